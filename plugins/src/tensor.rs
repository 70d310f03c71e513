//! Tensors' types and shapes. Nothing here allocates, except to report an error.

use std::fmt;

use mdtrt_comm::{Buffer, DataType, Error, Result, Shape};
use serde::Serialize;

/// Whether two dimensions are equal, or may turn out so.
pub(crate) fn may_equal(a: i64, b: i64) -> bool {
    a == b || a < 0 || b < 0
}

/// A tensor's type and shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorDesc {
    /// The elements' type.
    pub dtype: DataType,
    /// The dimensions.
    pub shape: Shape,
}

impl TensorDesc {
    /// Checks an `nvinfer1::DataType` and dimensions.
    #[inline(always)]
    pub fn new(type_code: i32, dims: &[i64]) -> Result<Self> {
        let dtype = DataType::from_code(type_code).ok_or_else(|| unsupported(type_code))?;
        Ok(Self { dtype, shape: Shape::new(dims)? })
    }

    /// The bytes that the tensor takes. Fails while a dimension is not known.
    #[inline]
    pub fn bytes(&self) -> Result<usize> {
        Ok(self.dtype.bytes(self.shape.elements()?))
    }
}

#[cold]
fn unsupported(type_code: i32) -> Error {
    let name = match type_code {
        9 => "int4".into(),
        11 => "e8m0".into(),
        code => format!("number {code}"),
    };
    Error::invalid(format!(
        "type {name} is not supported; cast the tensor to fp32, fp16, bf16, int8, int32 or int64"
    ))
}

impl fmt::Display for TensorDesc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

/// A dense row-major tensor.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    /// Its type and shape.
    pub desc: TensorDesc,
    /// Its bytes.
    pub data: Buffer<'a>,
}

/// An output's dimension, as `inputs[input].dims[axis] * times / over`, or with no input `times`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[allow(missing_docs)]
pub struct DimRule {
    pub input: Option<usize>,
    pub axis: usize,
    pub times: i64,
    pub over: i64,
}

impl DimRule {
    pub(crate) fn copy(input: usize, axis: usize) -> Self {
        Self { input: Some(input), axis, times: 1, over: 1 }
    }

    pub(crate) fn constant(length: i64) -> Self {
        Self { input: None, axis: 0, times: length, over: 1 }
    }

    pub(crate) fn apply(self, inputs: &[&Shape]) -> i64 {
        match self.input.map_or(1, |input| inputs[input].dims()[self.axis]) {
            -1 => -1,
            dim if self.times == self.over => dim,
            // What overflows stays too large for `Shape::new`, since only one factor exceeds 1.
            dim => dim.saturating_mul(self.times) / self.over,
        }
    }
}
