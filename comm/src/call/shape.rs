//! A tensor's dimensions.

use std::fmt;

use serde::{Deserialize, Serialize, Serializer};

use crate::{Error, Result};

/// The most dimensions of a tensor.
pub const MAX_DIMS: usize = 8;

/// So that the bytes of the widest type fit in an `i64`.
const MAX_ELEMENTS: i64 = i64::MAX / 8;

/// A tensor's dimensions, each -1 while it is not known. No product of them overflows.
#[derive(Clone, Copy, Eq, Deserialize)]
#[serde(try_from = "Vec<i64>")]
pub struct Shape {
    dims: [i64; MAX_DIMS],
    len: usize,
    /// -1 while a dimension is not known.
    elements: i64,
}

impl Shape {
    /// No dimensions.
    pub const SCALAR: Self = Self { dims: [0; MAX_DIMS], len: 0, elements: 1 };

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

    /// How many elements there are. Fails while a dimension is not known.
    #[inline]
    pub fn elements(&self) -> Result<usize> {
        usize::try_from(self.elements).map_err(|_| self.unknown())
    }

    #[cold]
    fn unknown(&self) -> Error {
        Error::invalid(format!(
            "shape {self:?} is not fully known; set every dimension before running"
        ))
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

impl Serialize for Shape {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        self.dims().serialize(serializer)
    }
}

impl TryFrom<Vec<i64>> for Shape {
    type Error = Error;

    fn try_from(dims: Vec<i64>) -> Result<Self> {
        Self::new(&dims)
    }
}
