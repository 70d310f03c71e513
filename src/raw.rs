//! Turns what C and C++ callers pass into checked Rust values.

use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;

use mdtrt_comm::{Error, Result};
use mdtrt_plugins::{RawField, field_width};

use crate::bridge::CField;

/// `text` for C, with any NUL spelt out.
pub fn c_string(text: impl Display) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).unwrap_or_default()
}

/// The error for a pointer `name` that must not be null.
pub fn null(name: &str) -> Error {
    Error::invalid(format!("`{name}` is null"))
}

/// # Safety
/// `text` is null or NUL-terminated, and lives for `'a`.
pub unsafe fn optional_text<'a>(text: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: as the caller promises.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str());
    text.transpose().map_err(|_| Error::invalid(format!("`{name}` is not UTF-8")))
}

/// A layer's name, which only labels it, so that any bytes will do.
///
/// # Safety
/// `name` is null or NUL-terminated.
pub unsafe fn layer_name(name: *const c_char) -> String {
    // SAFETY: as the caller promises.
    let name = if name.is_null() { c"" } else { unsafe { CStr::from_ptr(name) } };
    name.to_string_lossy().into_owned()
}

/// The length of the array `name`, which may be null only if it is empty.
pub fn length<T>(first: *const T, count: i32, name: &str) -> Result<usize> {
    match usize::try_from(count) {
        Err(_) => Err(Error::invalid(format!("`{name}` has a negative length, {count}"))),
        Ok(1..) if first.is_null() => Err(null(name)),
        Ok(count) => Ok(count),
    }
}

/// # Safety
/// `first` is null or points to `count` values that live for `'a`.
pub unsafe fn array<'a, T>(first: *const T, count: i32, name: &str) -> Result<&'a [T]> {
    Ok(match length(first, count, name)? {
        0 => &[],
        // SAFETY: not null, and the caller promises the rest.
        count => unsafe { std::slice::from_raw_parts(first, count) },
    })
}

/// # Safety
/// Each field's pointers are null or valid for its type and length.
pub unsafe fn fields(fields: &[CField]) -> Result<Vec<RawField<'_>>> {
    let convert = |field: &CField| {
        // SAFETY: as the caller promises.
        let name = unsafe { optional_text(field.name, "name") };
        let name = name.and_then(|name| name.ok_or_else(|| null("name")));
        let name = name.map_err(|error| error.within("a field"))?;
        // A type of unknown width gets no data; the parser refuses it by name.
        let width = field_width(field.type_code).unwrap_or(0);
        let data = match length(field.data, field.length, name)? * width {
            0 => &[][..],
            // SAFETY: not null, and the caller promises the rest.
            bytes => unsafe { std::slice::from_raw_parts(field.data, bytes) },
        };
        Ok(RawField { name, type_code: field.type_code, data })
    };
    fields.iter().map(convert).collect()
}

/// Fails unless the caller has room for exactly the outputs that the plugin has.
pub fn check_output_count(given: usize, real: usize) -> Result<()> {
    if given == real {
        return Ok(());
    }
    Err(Error::invalid(format!("{given} outputs were given, but the plugin has {real}")))
}
