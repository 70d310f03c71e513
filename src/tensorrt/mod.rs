//! Registers the plugins with each TensorRT in the process, however the library was loaded.
//!
//! Opening the library fills the global registries. `loadLibrary` opens it too, and then refuses
//! creators that its registry already holds, without telling us which registry that is. So
//! `getCreators` withdraws them from the global one, and [`follow_load_library`] puts them back if
//! they turn out to have gone to another.

mod find;
mod legacy;
mod library;
mod python;
mod rtx;

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use mdtrt_comm::{Error, Result, lock, settings};
use mdtrt_plugins::{NAMESPACE, operations};

use crate::bridge::{AnyCreator, new_creator};
use crate::factory::{Factory, Role};
use crate::first_copy::forward;
use crate::{guard, raw};
pub use library::Library;

/// One creator per operation, for one TensorRT or for a caller that is none we know. Never freed.
struct Creators {
    library: Option<Library>,
    list: Vec<*mut AnyCreator>,
    /// Whether we put them into the global registry. Those that `loadLibrary` put there must stay.
    self_registered: AtomicBool,
}

// SAFETY: a creator does not change once it is made.
unsafe impl Sync for Creators {}

/// The most recently used comes last.
static KNOWN: Mutex<Vec<&'static Creators>> = Mutex::new(Vec::new());

thread_local! {
    /// How far this thread's `loadLibrary` has come.
    static LOADING: Cell<Loading> = const { Cell::new(Loading::No) };
}

#[derive(Clone, Copy)]
enum Loading {
    No,
    Announced(&'static Creators),
    Withdrawn { creators: &'static Creators, versions: u32, names: u32 },
}

/// Registers with the TensorRT that is in the process or will be. There may be none.
pub fn register_at_load() -> Result<()> {
    register_with(&find::libraries()?)
}

/// As [`register_at_load`], but fails if there is no TensorRT.
pub fn register() -> Result<()> {
    register_with(&some_libraries()?)
}

fn some_libraries() -> Result<Vec<Library>> {
    Some(find::libraries()?).filter(|found| !found.is_empty()).ok_or_else(|| {
        Error::environment(format!(
            "no TensorRT was found; load it first, or set {} to its library file",
            settings::TENSORRT
        ))
    })
}

fn register_with(libraries: &[Library]) -> Result<()> {
    // One TensorRT's refusal must not keep the plugins from the others.
    let outcomes = libraries.iter().map(|library| Creators::of(Some(*library)).register());
    outcomes.collect::<Vec<_>>().into_iter().collect()
}

impl Creators {
    fn of(library: Option<Library>) -> &'static Self {
        let mut known = lock(&KNOWN);
        let creators = match known.iter().position(|creators| creators.library == library) {
            Some(index) => known.remove(index),
            None => {
                let list = operations().iter().enumerate().map(|(index, &operation)| {
                    new_creator(Box::new(Factory {
                        operation,
                        caller: library,
                        role: Role::Listed(index),
                    }))
                });
                Box::leak(Box::new(Self {
                    library,
                    list: list.collect(),
                    self_registered: false.into(),
                }))
            }
        };
        known.push(creators);
        creators
    }

    fn register(&self) -> Result<()> {
        let Some(library) = self.library else { return Ok(()) };
        rtx::provide_unversioned_name(library);
        let namespace = raw::c_string(NAMESPACE);
        for creator in &self.list {
            // SAFETY: creators are never freed.
            if unsafe { library.register(*creator, &namespace) }? {
                self.self_registered.store(true, Ordering::Relaxed);
            }
        }
        Ok(())
    }

    /// False if there was nothing of ours to withdraw.
    fn withdraw(&self) -> bool {
        let ours = self.self_registered.swap(false, Ordering::Relaxed);
        let Some(library) = self.library.filter(|_| ours) else { return false };
        // SAFETY: creators are never freed.
        self.list.iter().for_each(|creator| unsafe { library.withdraw(*creator) });
        true
    }
}

/// `loadLibrary` calls this first. The finder lies within the calling TensorRT, which identifies it.
#[unsafe(export_name = "setLoggerFinder")]
extern "C" fn set_logger_finder(finder: *const c_void) {
    forward!(setLoggerFinder(finder));
    guard::logged(None, || {
        let creators = Creators::of(Library::containing(finder));
        LOADING.set(Loading::Announced(creators));
        creators.library.into_iter().for_each(rtx::provide_unversioned_name);
        Ok(())
    });
}

/// `loadLibrary` calls this second, and `deregisterLibrary` calls it alone.
#[unsafe(export_name = "getCreators")]
extern "C" fn get_creators(count: &mut i32) -> *const *mut AnyCreator {
    forward!(getCreators(count));
    let creators = guard::logged(None, || {
        if let Loading::Announced(creators) = LOADING.replace(Loading::No) {
            if creators.withdraw() && creators.library.is_some_and(Library::has_known_load_order) {
                LOADING.set(Loading::Withdrawn { creators, versions: 0, names: 0 });
            }
            return Ok(creators);
        }
        let latest = lock(&KNOWN).last().copied();
        Ok(latest.unwrap_or_else(|| Creators::of(None)))
    });
    *count = creators.map_or(0, |creators| creators.list.len() as i32);
    creators.map_or(ptr::null(), |creators| creators.list.as_ptr())
}

/// What TensorRT has just asked a creator for.
pub enum Read {
    FirstVersion,
    LastName,
}

/// Follows `loadLibrary` by what it reads. It checks each creator, reading the name twice and the
/// version once, or twice if it then refuses the library. Then it adds them in order, reading each
/// name again. Its registry is locked meanwhile, and may be listed but not changed.
pub fn follow_load_library(read: Read) -> Result<()> {
    let Loading::Withdrawn { creators, mut versions, mut names } = LOADING.get() else {
        return Ok(());
    };
    match read {
        Read::FirstVersion => versions += 1,
        Read::LastName => names += 1,
    }
    if versions < 2 && names < 3 {
        LOADING.set(Loading::Withdrawn { creators, versions, names });
        return Ok(());
    }
    LOADING.set(Loading::No);
    // SAFETY: creators are never freed.
    let global = creators.library.is_some_and(|library| unsafe { library.holds(creators.list[0]) });
    if global { Ok(()) } else { creators.register() }
}
