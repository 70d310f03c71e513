//! Fields as TensorRT passes them: a name, a type's number and little-endian bytes.

use mdtrt_comm::{Error, Result};

// Numbered as nvinfer1::PluginFieldType.
/// `PluginFieldType::kFLOAT32`.
pub const FLOAT32: i32 = 1;
const FLOAT64: i32 = 2;
const INT8: i32 = 3;
const INT16: i32 = 4;
/// `PluginFieldType::kINT32`.
pub const INT32: i32 = 5;
/// `PluginFieldType::kCHAR`.
pub const CHAR: i32 = 6;
pub(crate) const BYTES: i32 = 8;
/// `PluginFieldType::kINT64`.
pub const INT64: i32 = 10;

/// The bytes in one value of a `PluginFieldType`, or `None` if no field takes that type.
pub fn field_width(type_code: i32) -> Option<usize> {
    match type_code {
        INT8 | CHAR | BYTES => Some(1),
        INT16 => Some(2),
        INT32 | FLOAT32 => Some(4),
        INT64 | FLOAT64 => Some(8),
        _ => None,
    }
}

/// A field that has not been checked.
#[derive(Clone, Copy, Debug)]
pub struct RawField<'a> {
    /// The field's name.
    pub name: &'a str,
    /// Its `PluginFieldType`.
    pub type_code: i32,
    /// Its values.
    pub data: &'a [u8],
}

impl<'a> RawField<'a> {
    /// Integers of any width. An empty list may claim any type: NumPy makes it a float.
    pub(crate) fn integers(&self) -> Result<impl ExactSizeIterator<Item = i64>> {
        let values = self.values()?;
        if !matches!(self.type_code, INT8 | INT16 | INT32 | INT64) && values.len() > 0 {
            return Err(self.wrong_type());
        }
        Ok(values.map(sign_extend))
    }

    pub(crate) fn integer(&self) -> Result<i64> {
        only(self.integers()?)
    }

    /// One float, or one integer: `weight_offset=1` in Python makes an ONNX integer.
    pub(crate) fn float(&self) -> Result<f64> {
        let bits = || only(self.values()?).map(sign_extend);
        Ok(match self.type_code {
            FLOAT32 => f32::from_bits(bits()? as u32).into(),
            FLOAT64 => f64::from_bits(bits()? as u64),
            _ => self.integer()? as f64,
        })
    }

    /// A string, less any final NUL.
    pub(crate) fn text(&self) -> Result<&'a [u8]> {
        if self.type_code != CHAR {
            return Err(self.wrong_type());
        }
        Ok(self.data.strip_suffix(b"\0").unwrap_or(self.data))
    }

    fn values(&self) -> Result<std::slice::ChunksExact<'a, u8>> {
        let width = field_width(self.type_code).ok_or_else(|| self.wrong_type())?;
        if !self.data.len().is_multiple_of(width) {
            let count = self.data.len();
            return Err(Error::invalid(format!("has {count} bytes for values of {width}")));
        }
        Ok(self.data.chunks_exact(width))
    }

    fn wrong_type(&self) -> Error {
        Error::invalid(match self.type_code {
            INT8 | INT16 | INT32 | INT64 => "is an integer".into(),
            FLOAT32 | FLOAT64 => "is a float".into(),
            CHAR => "is a string".into(),
            BYTES => "is untyped bytes".into(),
            code => format!("has the unsupported PluginFieldType {code}"),
        })
    }
}

/// A user's text in quotes, cut short enough for a message.
pub(crate) fn quoted(text: &[u8]) -> String {
    const MOST: usize = 64;
    let cut = if text.len() > MOST { "..." } else { "" };
    format!("{:?}{cut}", String::from_utf8_lossy(&text[..text.len().min(MOST)]))
}

fn only<T>(mut values: impl ExactSizeIterator<Item = T>) -> Result<T> {
    let count = values.len();
    let value = values.next().filter(|_| count == 1);
    value.ok_or_else(|| Error::invalid(format!("has {count} values")))
}

fn sign_extend(bytes: &[u8]) -> i64 {
    let mut wide = [0; 8];
    wide[8 - bytes.len()..].copy_from_slice(bytes);
    i64::from_le_bytes(wide) >> (64 - 8 * bytes.len())
}
