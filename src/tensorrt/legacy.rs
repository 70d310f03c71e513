//! Stands in for TensorRT-LLM's plugin library, when Torch-TensorRT loads this one in its place.

use std::ffi::{c_char, c_void};
use std::sync::Mutex;

use mdtrt_comm::{Error, Result, lock};
use mdtrt_plugins::legacy::{NAMES, NAMESPACE};
use mdtrt_plugins::operation;

use super::{Library, some_libraries};
use crate::factory::{Factory, Role};
use crate::first_copy::forward;
use crate::{guard, raw};

/// # Safety
/// `namespace` is null or NUL-terminated.
#[unsafe(export_name = "initTrtLlmPlugins")]
unsafe extern "C" fn init_plugins(logger: *mut c_void, namespace: *const c_char) -> bool {
    forward!(initTrtLlmPlugins(logger, namespace));
    let registered = guard::logged(None, || {
        // SAFETY: as the caller promises.
        match unsafe { raw::optional_text(namespace, "namespace") }? {
            None | Some(NAMESPACE) => some_libraries()?.into_iter().try_for_each(register),
            Some(other) => Err(Error::invalid(format!(
                "initTrtLlmPlugins was given the namespace {other:?}; use {NAMESPACE:?}"
            ))),
        }
    });
    registered.is_some()
}

fn register(library: Library) -> Result<()> {
    static DONE: Mutex<Vec<Library>> = Mutex::new(Vec::new());
    let mut done = lock(&DONE);
    if done.contains(&library) {
        return Ok(());
    }
    for name in NAMES {
        let factory =
            Factory { operation: operation(name)?, caller: Some(library), role: Role::Legacy };
        let creator = library.legacy_creator(factory);
        // SAFETY: creators are never freed.
        unsafe { library.register(creator, &raw::c_string(NAMESPACE)) }.map_err(|_| {
            Error::environment(format!(
                "{library} already has {NAMESPACE}'s {name}; load either TensorRT-LLM's plugin \
                 library or one copy of libmdtrt.so"
            ))
        })?;
    }
    done.push(library);
    Ok(())
}
