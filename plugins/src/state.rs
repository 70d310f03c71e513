//! The bytes that an engine saves for a layer. docs/plugins.md gives the format, which is fixed:
//!
//! `"\x89MDTRT\r\n"`, version: u32, content's length: u32, content, CRC-32 of all before it: u32.

use std::hint::black_box;

use mdtrt_comm::{Error, Result};

use crate::field::Fields;
use crate::raw::RawField;

const FORMAT: u32 = 1;
const HEADER_BYTES: usize = 16;
const CHECKSUM_BYTES: usize = 4;

/// Over twice what the longest name and the largest group need.
pub(crate) const MAX_BYTES: usize = 64 << 10;

/// An engine may embed this library, so the library's own bytes must not hold the magic.
pub(crate) fn magic() -> [u8; 8] {
    const INVERTED: u64 = !u64::from_le_bytes(*b"\x89MDTRT\r\n");
    (!black_box(INVERTED)).to_le_bytes()
}

/// The content of a saved state.
pub(crate) struct Saved<'a> {
    pub operation: &'a str,
    pub layer_name: &'a str,
    pub fields: Vec<RawField<'a>>,
}

pub(crate) fn encode(operation: &str, layer_name: &str, fields: &Fields) -> Vec<u8> {
    let mut content = [counted(operation.as_bytes()), counted(layer_name.as_bytes())].concat();
    for (spec, value) in fields.saved() {
        content.extend(counted(spec.name.as_bytes()));
        content.extend(spec.type_code.to_le_bytes());
        content.extend(counted(&value.to_bytes()));
    }
    let mut state = [&magic()[..], &FORMAT.to_le_bytes(), &counted(&content)].concat();
    state.extend(crc32fast::hash(&state).to_le_bytes());
    state
}

/// The length of the state that `bytes` start with, if all of it is there.
pub(crate) fn length(bytes: &[u8]) -> Result<usize> {
    let mut reader = Reader(bytes);
    let have = bytes.len();
    let cut_short = || damaged(&format!("it is cut short after {have} bytes"));
    if reader.take(magic().len()).ok_or_else(cut_short)? != magic() {
        return Err(damaged("it does not start as mdtrt's does"));
    }
    match reader.number().ok_or_else(cut_short)? {
        0 => return Err(damaged("its format version is 0")),
        FORMAT => {}
        newer => {
            return Err(Error::invalid(format!(
                "the saved state has format version {newer}, newer than the version {FORMAT} that \
                 this library reads; use a newer mdtrt, or rebuild the engine"
            )));
        }
    }
    let length = HEADER_BYTES + reader.number().ok_or_else(cut_short)? as usize + CHECKSUM_BYTES;
    if length > MAX_BYTES {
        return Err(damaged(&format!("it claims {length} bytes, over the limit of {MAX_BYTES}")));
    }
    if length > have { Err(cut_short()) } else { Ok(length) }
}

pub(crate) fn decode(state: &[u8]) -> Result<Saved<'_>> {
    let length = length(state)?;
    let (checked, checksum) = state[..length].split_at(length - CHECKSUM_BYTES);
    if crc32fast::hash(checked).to_le_bytes() != checksum {
        return Err(damaged("its checksum does not match"));
    }
    if length < state.len() {
        return Err(damaged("other bytes follow it"));
    }
    Reader(&checked[HEADER_BYTES..]).content().ok_or_else(|| damaged("its content is malformed"))
}

fn damaged(how: &str) -> Error {
    Error::invalid(format!(
        "the saved state is damaged: {how}; copy the engine file again, or rebuild it"
    ))
}

fn counted(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn content(mut self) -> Option<Saved<'a>> {
        let (operation, layer_name) = (self.text()?, self.text()?);
        let mut fields = Vec::new();
        while !self.0.is_empty() {
            let (name, type_code) = (self.text()?, self.number()? as i32);
            fields.push(RawField { name, type_code, data: self.counted()? });
        }
        Some(Saved { operation, layer_name, fields })
    }

    fn text(&mut self) -> Option<&'a str> {
        str::from_utf8(self.counted()?).ok()
    }

    fn counted(&mut self) -> Option<&'a [u8]> {
        let count = self.number()?;
        self.take(count as usize)
    }

    fn number(&mut self) -> Option<u32> {
        self.take(4)?.try_into().ok().map(u32::from_le_bytes)
    }

    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }
}
