//! What the targets share. Inputs start from sound layers, since chance never passes a checksum.

use arbitrary::Arbitrary;
use mdtrt_comm::Result;
use mdtrt_plugins::{Operation, Phase, Plugin, RawField, STATE_FIELD, operations};

/// An operation, by any number.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Op(u8);

impl Op {
    pub fn get(self) -> &'static Operation {
        operations()[usize::from(self.0) % operations().len()]
    }

    /// Sound values for the fields that have no default.
    pub fn required_fields(self) -> impl Iterator<Item = RawField<'static>> {
        let is_pair = self.get().end().is_some();
        self.get().fields().filter(|spec| spec.default().is_none()).map(move |spec| {
            let data: &[u8] = match spec.name {
                "reduce_op" => b"sum",
                "dtype" => b"fp16",
                _ if is_pair => &[2, 0, 0, 0],
                _ => &[3, 0, 0, 0],
            };
            RawField { name: spec.name, type_code: spec.type_code, data }
        })
    }

    pub fn restore(self, data: &[u8]) -> Result<Plugin> {
        let field = RawField { name: STATE_FIELD, type_code: 8, data };
        Plugin::create(self.get(), "", &[field], Phase::Runtime)
    }

    /// Whatever was accepted must be saved and read back unchanged.
    pub fn check_round_trip(self, plugin: &Plugin) {
        let again = self.restore(plugin.state()).expect("a state that we wrote is read");
        assert_eq!((again.state(), again.summary()), (plugin.state(), plugin.summary()));
    }
}

/// A sound state with some of its bytes replaced.
#[derive(Arbitrary, Debug)]
pub struct EditedState<'a> {
    pub op: Op,
    /// Whether the length and checksum are made to fit again.
    resealed: bool,
    /// Where, how many bytes go, and which come.
    edits: Vec<(u8, u8, &'a [u8])>,
}

impl EditedState<'_> {
    pub fn bytes(&self) -> Vec<u8> {
        let fields: Vec<_> = self.op.required_fields().collect();
        let sound = Plugin::create(self.op.get(), "layer", &fields, Phase::Build);
        let mut state = sound.expect("the required fields suffice").state().to_vec();
        for &(at, removed, added) in &self.edits {
            let at = usize::from(at) * state.len() / 255;
            state.splice(at..state.len().min(at + usize::from(removed)), added.iter().copied());
        }
        if self.resealed && state.len() >= 20 {
            let end = state.len() - 4;
            state[12..16].copy_from_slice(&(end as u32 - 16).to_le_bytes());
            let checksum = crc32fast::hash(&state[..end]);
            state[end..].copy_from_slice(&checksum.to_le_bytes());
        }
        state
    }
}
