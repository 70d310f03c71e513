//! The signature of every collective with one input and one output.

use mdtrt_comm::{Call, Collective, DataType, Error, Group, Result};

use super::{DimRules, PerTensor, Signature, like_first};
use crate::field::{AXIS, Fields, GROUP};
use crate::tensor::{Operand, Shape, elements};

pub(super) fn signature(collective: Collective, fields: &Fields) -> Box<dyn Signature> {
    let axis = fields.get(&AXIS).map(|_| fields.integer(&AXIS) as isize);
    Box::new(Plain { collective, axis, ranks: fields.ranks(&GROUP).len() as i64 })
}

#[derive(Debug)]
struct Plain {
    collective: Collective,
    axis: Option<isize>,
    ranks: i64,
}

impl Plain {
    /// The axis counted from the front, if the operation and `dims` both have it.
    fn axis_in(&self, dims: &[i64]) -> Option<usize> {
        let axis = self.axis?;
        let start = if axis < 0 { dims.len() } else { 0 };
        start.checked_add_signed(axis).filter(|&axis| axis < dims.len())
    }
}

impl Signature for Plain {
    fn input_names(&self, _count: usize) -> &[&'static str] {
        &["x"]
    }

    fn output_names(&self) -> &[&'static str] {
        &["y"]
    }

    fn output_types(&self, inputs: &[DataType]) -> Result<PerTensor<DataType>> {
        self.collective.check_type(inputs[0])?;
        Ok(PerTensor::from_iter([inputs[0]]))
    }

    fn check_shapes(&self, inputs: &[&Shape]) -> Result<()> {
        let (Some(given), dims) = (self.axis, inputs[0].dims()) else { return Ok(()) };
        let Some(axis) = self.axis_in(dims) else {
            return Err(Error::invalid(match dims.len() {
                0 => "x is a scalar, which has no axis; reshape it to [1]".into(),
                count => format!(
                    "x of shape {dims:?} has no axis {given}; set `axis` from -{count} to {}",
                    count - 1
                ),
            }));
        };
        let (length, ranks) = (dims[axis], self.ranks);
        if self.collective.splits_input() && length > 0 && length % ranks != 0 {
            return Err(Error::invalid(format!(
                "axis {given} of x has length {length}, which does not divide by the group's \
                 {ranks} ranks; pad it to a multiple of {ranks}"
            )));
        }
        Ok(())
    }

    fn output_dims(&self, _output: usize, inputs: &[&Shape]) -> DimRules {
        let mut rules = like_first(inputs);
        if let Some(axis) = self.axis_in(inputs[0].dims()) {
            match (self.collective.splits_input(), self.collective.joins_output()) {
                (true, false) => rules[axis].over = self.ranks,
                (false, true) => rules[axis].times = self.ranks,
                _ => {}
            }
        }
        rules
    }

    fn call<'a>(
        &self,
        group: &'a Group,
        tag: u32,
        inputs: &[Operand<'a>],
        outputs: &[Operand<'a>],
    ) -> Call<'a> {
        let dims = inputs[0].desc.shape.dims();
        let (before, after) = dims.split_at(self.axis_in(dims).unwrap_or(0));
        let pieces = if self.collective.splits_input() { group.size() } else { 1 };
        let piece = [elements(before), elements(after) / pieces];
        let (dtype, input, output) = (inputs[0].desc.dtype, inputs[0].data, outputs[0].data);
        Call { tag, ..Call::plain(self.collective, dtype, group, piece, input, output) }
    }
}
