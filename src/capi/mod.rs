//! The C API. `shim/include/mdtrt.h` documents each function and what its pointers must be.

mod directory;
mod plugin;
mod world;

use std::ffi::{CString, c_char};
use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use mdtrt_comm::{ErrorKind, Result};

use crate::first_copy::forward;
use crate::trt_plugin::CONTINUES_AFTER_ERRORS;
use crate::{guard, raw, tensorrt};

type Status = i32;

fn status(call: impl FnOnce() -> Result<()>) -> Status {
    match guard::caught(call).map_err(|error| error.kind()) {
        Ok(()) => 0,
        Err(ErrorKind::Invalid) => 1,
        Err(ErrorKind::Environment) => 2,
        Err(ErrorKind::GroupFailed) => 3,
        Err(ErrorKind::Internal) => 4,
    }
}

fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| raw::null(name))
}

/// Where the caller wants a result. It may be null, and may hold anything.
type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;

/// Gives the caller what `make` returns, or null if that fails.
fn create<T>(out: Out<Option<Box<T>>>, name: &str, make: impl FnOnce() -> Result<T>) -> Status {
    status(|| {
        let out = required(out, name)?.write(None);
        *out = Some(Box::new(make()?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn mdtrt_last_error() -> *const c_char {
    forward!(mdtrt_last_error());
    guard::last_error()
}

#[unsafe(no_mangle)]
extern "C" fn mdtrt_check() -> Status {
    forward!(mdtrt_check());
    status(mdtrt_comm::check)
}

#[unsafe(no_mangle)]
extern "C" fn mdtrt_continue_after_errors(enabled: i32) {
    forward!(mdtrt_continue_after_errors(enabled));
    CONTINUES_AFTER_ERRORS.store(enabled != 0, Ordering::Relaxed);
}

#[unsafe(no_mangle)]
extern "C" fn mdtrt_schema() -> *const c_char {
    forward!(mdtrt_schema());
    static JSON: OnceLock<CString> = OnceLock::new();
    let json = guard::caught(|| Ok(JSON.get_or_init(|| raw::c_string(mdtrt_plugins::schema()))));
    json.map_or(std::ptr::null(), |json| json.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn mdtrt_version() -> *const c_char {
    forward!(mdtrt_version());
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
pub extern "C" fn mdtrt_register() -> Status {
    forward!(mdtrt_register());
    status(tensorrt::register)
}
