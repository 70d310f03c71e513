//! Tensors' types and shapes. Nothing here allocates, except to report an error.

use std::fmt;

use mdtrt_comm::{Buffer, DataType, Error, Result};

pub(crate) const MAX_DIMS: usize = 8;

/// So that the bytes of the widest type fit in an `i64`.
const MAX_ELEMENTS: i64 = i64::MAX / 8;

/// A tensor's dimensions, each -1 while it is not known. No product of them overflows.
#[derive(Clone, Copy, Eq)]
pub struct Shape {
    dims: [i64; MAX_DIMS],
    len: usize,
    /// -1 while a dimension is not known.
    elements: i64,
}

impl Shape {
    /// Checks `dims`. None at all make a scalar.
    #[inline(always)]
    pub fn new(dims: &[i64]) -> Result<Self> {
        let (mut least, mut elements, mut largest_product) = (0, 1_i64, 1_i64);
        for &dim in dims {
            least = least.min(dim);
            elements = elements.wrapping_mul(dim);
            largest_product = largest_product.saturating_mul(dim.max(1));
        }
        if dims.len() > MAX_DIMS || least < -1 || largest_product > MAX_ELEMENTS {
            return Err(Self::refusal(dims));
        }
        Ok(Self {
            dims: std::array::from_fn(|axis| dims.get(axis).copied().unwrap_or(0)),
            len: dims.len(),
            elements: if least < 0 { -1 } else { elements },
        })
    }

    /// Apart, so that `new` is small enough to inline: every call describes all its tensors.
    #[cold]
    fn refusal(dims: &[i64]) -> Error {
        let len = dims.len();
        Error::invalid(if len > MAX_DIMS {
            format!("a tensor has {len} dimensions; reshape it to {MAX_DIMS} or fewer")
        } else if dims.iter().any(|&dim| dim < -1) {
            format!(
                "shape {dims:?} has a negative dimension; use 0 or more, or -1 for one not yet known"
            )
        } else {
            format!("shape {dims:?} is too large; keep a tensor below 2^60 elements")
        })
    }

    /// The dimensions.
    #[inline]
    pub fn dims(&self) -> &[i64] {
        &self.dims[..self.len]
    }

    /// Whether these are its dimensions. For so few, a loop beats the `memcmp` that `==` calls.
    #[inline]
    pub fn has_dims(&self, dims: &[i64]) -> bool {
        dims.len() == self.len && dims.iter().zip(&self.dims).all(|(a, b)| a == b)
    }
}

impl PartialEq for Shape {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.has_dims(other.dims())
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.dims().fmt(f)
    }
}

/// The elements in known `dims` of a [`Shape`].
pub(crate) fn elements(dims: &[i64]) -> usize {
    dims.iter().product::<i64>() as usize
}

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
        let elements = usize::try_from(self.shape.elements).map_err(|_| unknown(self.shape))?;
        Ok(self.dtype.bytes(elements))
    }
}

#[cold]
fn unsupported(type_code: i32) -> Error {
    let name = match type_code {
        4 => "bool".into(),
        5 => "uint8".into(),
        9 => "int4".into(),
        11 => "e8m0".into(),
        code => format!("number {code}"),
    };
    Error::invalid(format!(
        "type {name} is not supported; cast the tensor to fp32, fp16, bf16, int8, int32 or int64"
    ))
}

#[cold]
fn unknown(shape: Shape) -> Error {
    Error::invalid(format!(
        "shape {shape:?} is not fully known; set every dimension before running"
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

/// A [`Tensor`] whose description has been checked, and is not copied for each call.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    pub desc: &'a TensorDesc,
    pub data: Buffer<'a>,
}

/// An output's dimension, as `inputs[input].dims[axis] * times / over`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct DimRule {
    pub input: usize,
    pub axis: usize,
    pub times: i64,
    pub over: i64,
}

impl DimRule {
    pub(crate) fn apply(self, inputs: &[&Shape]) -> i64 {
        match inputs[self.input].dims()[self.axis] {
            -1 => -1,
            dim if self.times == self.over => dim,
            // What overflows stays too large for `Shape::new`, since only one factor exceeds 1.
            dim => dim.saturating_mul(self.times) / self.over,
        }
    }
}
