//! One copy of TensorRT in the process: its global registry and its logger.

use std::ffi::{CStr, c_int, c_void};
use std::fmt::{self, Display};
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use libloading::os::unix as dl;
use log::Level;
use mdtrt_comm::{Error, Result, lock};
use mdtrt_plugins::STATE_FIELD;

use crate::bridge::{Abi, AnyCreator, AnyLogger, AnyRegistry, new_abi, new_creator, old_abi};
use crate::factory::Factory;
use crate::raw::c_string;

/// It stays loaded for good.
#[derive(Clone, Copy)]
pub struct Library {
    /// As `getInferLibVersion`: 101601 is 10.16.1.
    version: i32,
    registry: *mut AnyRegistry,
    find_logger: extern "C" fn() -> *mut AnyLogger,
}

// SAFETY: TensorRT's registry may be used from any thread.
unsafe impl Send for Library {}

impl Library {
    /// Loads `file`, a path or a name for the loader to search for.
    pub fn open(file: &Path) -> Result<Self> {
        Self::open_with(file, 0)
    }

    /// `file`, if it is a TensorRT that is loaded already.
    pub fn loaded(file: &Path) -> Option<Self> {
        Self::open_with(file, libc::RTLD_NOLOAD).ok()
    }

    /// The TensorRT that `address` lies in.
    pub fn containing(address: *const c_void) -> Option<Self> {
        Self::loaded(&mdtrt_comm::process::file_containing(address)?)
    }

    fn open_with(file: &Path, flags: c_int) -> Result<Self> {
        let refuse = |cause: &dyn Display| {
            Error::environment(format!("cannot use {} as TensorRT: {cause}", file.display()))
        };
        let failed = |error: libloading::Error| refuse(&error);
        // SAFETY: TensorRT may be loaded at any time, and these are its functions' signatures.
        let library = unsafe {
            let handle = dl::Library::open(Some(file), dl::RTLD_LAZY | flags).map_err(failed)?;
            let version = handle.get::<extern "C" fn() -> i32>(b"getInferLibVersion\0");
            let registry = handle.get::<extern "C" fn() -> _>(b"getPluginRegistry\0");
            let library = Self {
                version: version.map_err(failed)?(),
                registry: registry.map_err(failed)?(),
                find_logger: *handle.get(b"getLogger\0").map_err(failed)?,
            };
            handle.into_raw();
            library
        };
        // Before version 10 the number had fewer digits, so 8.6.1 is 8601.
        if library.registry.is_null() || matches!(library.version, ..10000 | 100_000..101_300) {
            return Err(refuse(&"it is too old; use TensorRT 10.13 or later"));
        }
        Ok(library)
    }

    /// Whether this is TensorRT for RTX, whose versions began again at 1.
    pub fn is_rtx(self) -> bool {
        self.version < 100000
    }

    /// Whether `loadLibrary` takes the steps that [`super::follow_load_library`] counts on. They are
    /// undocumented, and a wrong guess would deadlock, so only tried versions count.
    pub fn has_known_load_order(self) -> bool {
        matches!(self.version / 100, 107 | 1016..=1104)
    }

    /// Whether the global registry holds `creator`.
    ///
    /// # Safety
    /// `creator` is an `IPluginCreatorInterface` that is never freed.
    pub unsafe fn holds(self, creator: *mut AnyCreator) -> bool {
        let _turn = turn();
        // SAFETY: the registry is this TensorRT's, and the caller promises the rest.
        unsafe { self.abi().holds(self.registry, creator) }
    }

    /// Adds `creator` to the global registry. False if it was there.
    ///
    /// # Safety
    /// As [`Self::holds`].
    pub unsafe fn register(self, creator: *mut AnyCreator, namespace: &CStr) -> Result<bool> {
        let (_turn, abi, registry) = (turn(), self.abi(), self.registry);
        // SAFETY: as in `holds`.
        unsafe {
            if abi.holds(registry, creator) {
                return Ok(false);
            }
            if abi.add(registry, creator, namespace.as_ptr()) {
                return Ok(true);
            }
        }
        Err(Error::environment(format!(
            "{self} already has plugins of mdtrt's names; load only one copy of libmdtrt.so"
        )))
    }

    /// A V2 creator as this TensorRT lays it out. It is never freed.
    pub fn legacy_creator(self, factory: Factory) -> *mut AnyCreator {
        // SAFETY: `new_creator` makes a V3 creator that is never freed.
        unsafe { self.abi().as_legacy(new_creator(Box::new(factory)), STATE_FIELD) }
    }

    /// Takes `creator` out of the global registry, if it is there.
    ///
    /// # Safety
    /// As [`Self::holds`].
    pub unsafe fn withdraw(self, creator: *mut AnyCreator) {
        let _turn = turn();
        // SAFETY: as in `holds`.
        unsafe {
            if self.abi().holds(self.registry, creator) {
                self.abi().remove(self.registry, creator);
            }
        }
    }

    /// Passes `text` to the logger of this TensorRT's builders and runtimes. False if there is none.
    ///
    /// # Safety
    /// This TensorRT is calling us on this thread, so that its logger is alive.
    pub unsafe fn log(self, level: Level, text: impl Display) -> bool {
        let logger = (self.find_logger)();
        if !logger.is_null() {
            // Both count error, warning, info and verbose from 1.
            let severity = level.min(Level::Debug) as i32;
            let text = c_string(format_args!("[mdtrt] {text}"));
            // SAFETY: as the caller promises.
            unsafe { self.abi().log(logger, severity, text.as_ptr()) };
        }
        !logger.is_null()
    }

    fn abi(self) -> &'static Abi {
        let first_new = if self.is_rtx() { 10500 } else { 110000 };
        if self.version < first_new { old_abi() } else { new_abi() }
    }
}

/// Listing a registry spoils the list that it gave before, so our threads take turns.
fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    lock(&TURN)
}

impl PartialEq for Library {
    fn eq(&self, other: &Self) -> bool {
        self.registry == other.registry
    }
}

impl Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let product = if self.is_rtx() { "TensorRT-RTX" } else { "TensorRT" };
        write!(f, "{product} {}.{}", self.version / 10000, self.version / 100 % 100)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::ptr::null_mut;

    use super::*;

    #[test]
    fn the_logger_is_looked_for_only_while_tensorrt_calls_us() {
        thread_local!(static LOOKS: Cell<u32> = const { Cell::new(0) });
        extern "C" fn find_logger() -> *mut AnyLogger {
            LOOKS.set(LOOKS.get() + 1);
            null_mut()
        }
        let log = || log::logger().log(&log::Record::builder().level(Level::Info).build());
        let library = Library { version: 0, registry: null_mut(), find_logger };
        crate::logging::called_by(Some(library), log);
        log();
        assert_eq!(LOOKS.get(), 1);
    }
}
