//! The operations. To add one, describe it in a file here and list it in `OPERATIONS`.

mod all_gather;
mod all_reduce;
mod all_reduce_rms_norm;
mod all_to_all;
mod broadcast;
mod gather_to_root;
mod gemm;
mod plain;
mod reduce_scatter;
mod reduce_to_root;
mod scatter_from_root;

use std::fmt;

use arrayvec::ArrayVec;
use mdtrt_comm::{Call, DataType, Error, Gemm, Group, Result};

use crate::field::{CHANNEL, FieldSpec, Fields, GROUP, RANK, TAG, WORLD_SIZE};
use crate::raw::{RawField, quoted};
use crate::tensor::{DimRule, MAX_DIMS, Operand, Shape};

static OPERATIONS: [&Operation; 11] = [
    &all_reduce::OPERATION,
    &all_gather::OPERATION,
    &reduce_scatter::OPERATION,
    &all_to_all::OPERATION,
    &broadcast::OPERATION,
    &reduce_to_root::OPERATION,
    &gather_to_root::OPERATION,
    &scatter_from_root::OPERATION,
    &all_reduce_rms_norm::OPERATION,
    &gemm::ALL_REDUCE,
    &gemm::ALL_REDUCE_RMS_NORM,
];

/// Every operation.
pub fn operations() -> &'static [&'static Operation] {
    &OPERATIONS
}

/// The operation called `name`.
pub fn operation(name: &str) -> Result<&'static Operation> {
    OPERATIONS.into_iter().find(|operation| operation.name == name).ok_or_else(|| {
        let (name, names) = (quoted(name.as_bytes()), OPERATIONS.map(Operation::name).join(", "));
        Error::invalid(format!("unknown operation {name}; use one of {names}"))
    })
}

/// The description of one kind of plugin.
#[derive(Debug)]
pub struct Operation {
    name: &'static str,
    own_fields: &'static [&'static FieldSpec],
    pub(crate) signature: fn(&Fields) -> Box<dyn Signature>,
}

impl Operation {
    /// The plugin's name, and its op type in ONNX.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The fields that all operations have, then its own.
    pub fn fields(&self) -> impl Iterator<Item = &'static FieldSpec> + use<> {
        let common = [&WORLD_SIZE, &GROUP, &RANK, &TAG, &CHANNEL];
        common.into_iter().chain(self.own_fields.iter().copied())
    }

    /// Those of `offered` that are among its fields.
    pub fn taken<'a>(&self, offered: impl IntoIterator<Item = RawField<'a>>) -> Vec<RawField<'a>> {
        offered.into_iter().filter(|it| self.fields().any(|spec| spec.name == it.name)).collect()
    }
}

/// One item for each input, or for each output, kept off the heap.
pub(crate) type PerTensor<T> = ArrayVec<T, 8>;

/// A rule for each dimension of an output.
pub(crate) type DimRules = ArrayVec<DimRule, MAX_DIMS>;

/// The tensors that an operation takes and gives once its fields are set, and the call they make.
///
/// Every method gets as many inputs as there are `input_names`, and allocates only to fail.
pub(crate) trait Signature: fmt::Debug + Send + Sync {
    /// The names of `count` inputs if it takes that many, or else of those that it usually takes.
    fn input_names(&self, count: usize) -> &[&'static str];

    fn output_names(&self) -> &[&'static str];

    /// Checks the inputs' types.
    fn output_types(&self, inputs: &[DataType]) -> Result<PerTensor<DataType>>;

    /// Checks what is known of the inputs' shapes.
    fn check_shapes(&self, inputs: &[&Shape]) -> Result<()>;

    /// For shapes that have been checked.
    fn output_dims(&self, output: usize, inputs: &[&Shape]) -> DimRules;

    /// For tensors that have been checked.
    fn call<'a>(
        &self,
        group: &'a Group,
        tag: u32,
        inputs: &[Operand<'a>],
        outputs: &[Operand<'a>],
    ) -> Call<'a>;

    /// The product that stands in for the call's input, if there is one.
    fn gemm<'a>(&self, _inputs: &[Operand<'a>]) -> Option<Gemm<'a>> {
        None
    }
}

/// The rules for an output that is shaped like the first input.
fn like_first(inputs: &[&Shape]) -> DimRules {
    (0..inputs[0].dims().len()).map(|axis| DimRule { input: 0, axis, times: 1, over: 1 }).collect()
}
