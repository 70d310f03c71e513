//! Makes a later copy of the library hand every call to the first.
//!
//! A plan can carry the library, and a program can open it from two places. Each copy would have
//! worlds and errors of its own, which the other's `mdtrt_check` could not see.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::LazyLock;

use libloading::os::unix::{Library, RTLD_LAZY};
use mdtrt_comm::Error;
use mdtrt_comm::process::file_containing;

use crate::bridge::AnyCreator;
use crate::guard;

/// Starts each exported function. In a later copy, returns what the first copy's function does.
macro_rules! forward {
    ($name:ident($($argument:ident),*)) => {
        if $crate::first_copy::is_another() {
            let Some(address) = $crate::first_copy::function(stringify!($name)) else {
                // The first copy made any handle among them, so we cannot free it.
                let _kept = std::mem::ManuallyDrop::new(($($argument,)*));
                return $crate::first_copy::Failure::VALUE;
            };
            // SAFETY: an exported function has the same signature and terms in every version.
            return unsafe {
                let function: unsafe extern "C" fn($(forward!(@type $argument)),*) -> _ =
                    std::mem::transmute(address);
                function($($argument),*)
            };
        }
    };
    (@type $argument:ident) => { _ };
}
pub(crate) use forward;

/// The first copy, unless this is it.
static FIRST: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: this loads nothing, and the symbol is not called.
    unsafe {
        // Every copy has this SONAME whatever its file is called, and the loader gives the first.
        let first = Library::open(Some("libmdtrt.so"), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
        let theirs = *first.get::<*const c_void>(b"mdtrt_version\0").ok()?;
        (file_containing(theirs) != file_containing(function as *const c_void)).then_some(first)
    }
});

/// Whether another copy came before this one.
#[inline]
pub fn is_another() -> bool {
    FIRST.is_some()
}

/// The first copy's function `name`. Logs an error if that copy is too old to have it.
pub fn function(name: &str) -> Option<*const c_void> {
    let first = FIRST.as_ref()?;
    // SAFETY: only the address is taken.
    let find = |name: &str| unsafe { first.get::<*const c_void>(name.as_bytes()) }.map(|it| *it);
    guard::logged(None, || {
        find(name).map_err(|_| {
            let file = find("mdtrt_version").ok().and_then(file_containing).unwrap_or_default();
            Error::environment(format!(
                "{} was loaded first, and is too old to have {name}; load the newer libmdtrt.so \
                 before it",
                file.display()
            ))
        })
    })
}

/// What an exported function returns when it cannot run.
pub trait Failure {
    const VALUE: Self;
}

impl Failure for () {
    const VALUE: Self = ();
}

impl Failure for bool {
    const VALUE: Self = false;
}

impl Failure for i32 {
    /// `MDTRT_ERROR_ENVIRONMENT`.
    const VALUE: Self = 2;
}

impl Failure for *const c_char {
    const VALUE: Self = c"".as_ptr();
}

impl Failure for *const *mut AnyCreator {
    const VALUE: Self = ptr::null();
}
