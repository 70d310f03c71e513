//! An operation with checked fields: all that an engine saves, and no more.

use std::fmt;

use mdtrt_comm::{CallId, Error, Group, Result};

use crate::field::{Fields, Value};
use crate::fields::{CHANNEL, GROUP, MODEL, RANK, ROOT, TAG, WORLD_SIZE};
use crate::raw::{self, RawField, quoted};
use crate::signature::Signature;
use crate::{Operation, STATE_FIELD, operation, state};

const MAX_NAME_BYTES: usize = 4096;

/// One collective of a model.
#[derive(Debug)]
pub struct LayerSpec {
    operation: &'static Operation,
    name: String,
    fields: Fields,
    group: Group,
    state: Vec<u8>,
    is_restored: bool,
    pub(crate) id: CallId,
    pub(crate) signature: Signature,
}

impl LayerSpec {
    /// From a user's fields, or from the one field that an engine saved.
    pub fn new(op: &'static Operation, name: &str, given: &[RawField]) -> Result<Self> {
        if name.len() > MAX_NAME_BYTES {
            let (name, count) = (quoted(name.as_bytes()), name.len());
            return Err(Error::invalid(format!(
                "the layer name {name} has {count} bytes; shorten it to {MAX_NAME_BYTES} or fewer"
            )));
        }
        let layer = match given {
            [saved] if saved.name == STATE_FIELD => Self::restore_as(op, saved),
            _ if given.iter().any(|field| field.name == STATE_FIELD) => Err(Error::invalid(
                format!("field `{STATE_FIELD}` already holds every field; give it alone"),
            )),
            _ => Self::from_fields(op, name, given),
        };
        layer.map_err(|error| error.within(Title(op, name)))
    }

    /// From exactly one saved state.
    pub(crate) fn restore(state: &[u8]) -> Result<Self> {
        let saved = state::decode(state)?;
        let layer = operation(saved.operation)
            .and_then(|op| Self::from_fields(op, saved.layer_name, &saved.fields));
        layer.map(|layer| Self { is_restored: true, ..layer }).map_err(|error| {
            let name = quoted(saved.layer_name.as_bytes());
            error.within(format_args!(
                "the saved state of {name} may come from a newer mdtrt; use that one, or rebuild \
                 the engine. This one reports"
            ))
        })
    }

    fn restore_as(op: &'static Operation, saved: &RawField) -> Result<Self> {
        if saved.type_code != raw::BYTES {
            return Err(Error::invalid(format!(
                "field `{STATE_FIELD}` has PluginFieldType {}; pass it as bytes (kUNKNOWN)",
                saved.type_code
            )));
        }
        let layer = Self::restore(saved.data)?;
        if layer.operation.name() != op.name() {
            let (title, name) = (layer.title(), layer.operation.name());
            return Err(Error::invalid(format!(
                "the saved state is that of {title}; give it to the plugin {name}"
            )));
        }
        Ok(layer)
    }

    fn from_fields(operation: &'static Operation, name: &str, given: &[RawField]) -> Result<Self> {
        let fields = Fields::parse(&operation.fields().collect::<Vec<_>>(), name, given)?;
        let (group, signature) = (checked_group(&fields)?, Signature::new(operation, &fields));
        if operation.end().is_some() && group.size() != 2 {
            return Err(Error::invalid(format!(
                "the group is {:?}; set `group` to the rank that sends and the rank that receives",
                group.ranks()
            )));
        }
        fields
            .integer(&RANK)
            .try_into()
            .into_iter()
            .try_for_each(|rank| signature.check_end(rank))?;
        Ok(Self {
            operation,
            name: name.into(),
            group,
            state: state::encode(operation.name(), name, &fields),
            is_restored: false,
            id: CallId { tag: fields.count(&TAG), model: fields.count(&MODEL) },
            signature,
            fields,
        })
    }

    /// The layer's operation.
    pub fn operation(&self) -> &'static Operation {
        self.operation
    }

    /// The layer's name in the model.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The operation and the name, for messages.
    pub fn title(&self) -> impl fmt::Display {
        Title(self.operation, &self.name)
    }

    /// Every field by name, with defaults filled in.
    pub fn fields(&self) -> impl Iterator<Item = (&'static str, &Value)> {
        self.fields.iter().map(|(spec, value)| (spec.name, value))
    }

    /// The fields on which all members must agree.
    pub fn shared_fields(&self) -> impl Iterator<Item = (&'static str, &Value)> {
        self.fields
            .iter()
            .filter(|(spec, _)| spec.is_shared)
            .map(|(spec, value)| (spec.name, value))
    }

    /// The operation and its saved fields, on one line.
    pub fn summary(&self) -> String {
        let start = self.operation.name().to_owned();
        self.fields
            .saved()
            .fold(start, |line, (spec, value)| format!("{line} {}={value}", spec.name))
    }

    /// How many ranks the model was split over.
    pub fn world_size(&self) -> u32 {
        self.fields.count(&WORLD_SIZE)
    }

    /// The ranks that take part.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// The rank whose shard the engine holds, unless any rank may run it.
    pub fn rank(&self) -> Option<u32> {
        self.fields.integer(&RANK).try_into().ok()
    }

    /// Fails if it is one end of a call, and `rank` must run the other.
    pub fn check_end(&self, rank: u32) -> Result<()> {
        self.signature.check_end(rank)
    }

    pub(crate) fn channel(&self) -> u32 {
        self.fields.count(&CHANNEL)
    }

    /// Whether both stand for one layer of one plan. TensorRT restores a layer for each profile, and
    /// again each time that the plan is deserialised.
    pub(crate) fn is_twin_of(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
            || (self.is_restored
                && other.is_restored
                && self.id == other.id
                && self.state == other.state)
    }

    /// What an engine saves.
    pub fn state(&self) -> &[u8] {
        &self.state
    }
}

/// The group, if it agrees with the other fields that name ranks.
fn checked_group(fields: &Fields) -> Result<Group> {
    let (ranks, world_size) = (fields.ranks(&GROUP), fields.count(&WORLD_SIZE));
    if let Some(rank) = ranks.iter().find(|&&rank| rank >= world_size) {
        return Err(GROUP.refuse(format_args!("lists rank {rank} of only {world_size}")));
    }
    let group = Group::new(ranks.into()).map_err(|error| error.within("field `group`"))?;
    for spec in [&RANK, &ROOT] {
        if let Some(&Value::Integer(rank @ 0..)) = fields.get(spec)
            && group.position(rank.unsigned_abs()).is_none()
        {
            return Err(Error::invalid(format!(
                "field `{}` is {rank}, which is not in the group {ranks:?}; name one of its ranks",
                spec.name
            )));
        }
    }
    Ok(group)
}

struct Title<'a>(&'a Operation, &'a str);

impl fmt::Display for Title<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.0.name(), self.1)
    }
}
