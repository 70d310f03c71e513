//! The symmetric window that the results of GEMMs are written to, and summed in.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use super::communicator::Communicator;
use super::library::{Functions, Version};
use super::schedule::{Reduction, Step, Transfer};
use super::watchdog;
use crate::health::Health;
use crate::{DataType, Error, ReduceOp, Result, lock};

/// Holds 4096 rows of 8192 16-bit values.
pub(super) const WINDOW_BYTES: usize = 64 << 20;
/// Below this a sum gains less in the window than it loses: there the guard's gather is a kernel of its own.
pub(super) const LEAST_WINDOWED_BYTES: usize = 1 << 20;
const COLL_SYMMETRIC: c_int = 1;
/// The symmetric kernels of 2.28.3 to 2.30.4 do not wait for the kernel before them, so they can sum
/// a GEMM's result before it is complete. Before 2.29.7 an abort does not end them either.
const OLDEST_WITH_WINDOWS: Version = Version(23007);
/// The word of the communicator's host page that members sum their statuses in.
const STATUS_WORD: usize = 64;
const _: () = assert!(STATUS_WORD * size_of::<u32>() >= size_of::<mdtrt_kernels::GuardStatus>());

/// A channel's window, once its members have tried for one.
pub(super) struct Window {
    is_on_one_machine: bool,
    /// Its address, unless all members do without.
    address: OnceLock<Option<u64>>,
}

impl Window {
    pub fn new(is_on_one_machine: bool) -> Self {
        Self { is_on_one_machine, address: OnceLock::new() }
    }

    /// The window's address, unless all members do without. The first call waits for the others,
    /// or until the group fails.
    ///
    /// # Safety
    /// As for [`Communicator::queue`]. After an error, nothing more may be queued.
    pub unsafe fn open(
        &self,
        on: &Arc<Communicator>,
        health: &Arc<Health>,
        rank: u32,
    ) -> Result<Option<u64>> {
        if let Some(address) = self.address.get() {
            return Ok(*address);
        }
        let outcome = match obstacle(on.nccl().version, self.is_on_one_machine) {
            Some(cause) => Err(Error::environment(cause)),
            None => {
                let (on, its_health) = (on.clone(), health.clone());
                // SAFETY: the caller's promise, which waits until this ends or the group fails.
                let set_up = move || unsafe {
                    let context = on.module.context();
                    context.with_relaxed_capture(|| lock(&on.window).set_up(&on, &its_health))
                };
                // With NVSwitch part of the wait is in the CUDA driver, where no abort reaches it.
                watchdog::run_apart("mdtrt-window", health, set_up)?
            }
        };
        match &outcome {
            Ok(_) => log::info!("rank {rank}: GEMMs are summed in an NCCL window"),
            Err(cause) => {
                log::info!("rank {rank}: GEMMs are summed in an ordinary buffer, because {cause}");
            }
        }
        Ok(*self.address.get_or_init(|| outcome.ok()))
    }
}

/// Why no member should try for a window. All members pass the same.
fn obstacle(version: Version, is_on_one_machine: bool) -> Option<String> {
    if version < OLDEST_WITH_WINDOWS {
        return Some(format!("windows need NCCL {OLDEST_WITH_WINDOWS} or later"));
    }
    // Over a network it gains nothing, and its set-up can spoil a graph capture.
    (!is_on_one_machine).then(|| "the ranks are on several machines".into())
}

/// What this member has of a window so far.
#[derive(Default)]
pub(super) struct Registration {
    address: u64,
    /// An `ncclWindow_t`.
    handle: usize,
}

impl Registration {
    /// Gives the address. The inner error says why there is no window, and the outer one that the
    /// members cannot talk.
    ///
    /// # Safety
    /// As for [`Communicator::queue`].
    unsafe fn set_up(&mut self, on: &Communicator, health: &Health) -> Result<Result<u64>> {
        let Functions { ncclMemAlloc, ncclCommWindowRegister, .. } = &on.nccl().functions;
        // Each step can outlast the notice that an abort gives, and an abort can end one as if well.
        let agree = |mine| {
            health.check()?;
            // SAFETY: the caller's promise.
            let outcome = unsafe { all_succeeded(on, mine) }?;
            health.check().map(|()| outcome)
        };
        health.check()?;
        // SAFETY: the caller's promise. NCCL writes one address, and one handle.
        unsafe {
            let allocated = on.nccl().status(ncclMemAlloc(&mut self.address, WINDOW_BYTES));
            if let Err(cause) = agree(allocated)? {
                return Ok(Err(cause));
            }
            let mut handle: *mut c_void = null_mut();
            let (comm, address) = (on.handle(), self.address);
            let code =
                ncclCommWindowRegister(comm, address, WINDOW_BYTES, &mut handle, COLL_SYMMETRIC);
            let registered = on.settle(code).and_then(|()| match handle.is_null() {
                true => Err(Error::environment(
                    "NCCL registers no windows with these GPUs and NCCL_* settings",
                )),
                false => Ok(()),
            });
            self.handle = handle as usize;
            Ok(agree(registered)?.map(|()| address))
        }
    }

    /// Runs `end`, which ends the communicator, and frees the window around it.
    ///
    /// # Safety
    /// The context must be current, and nothing may use the window any more.
    pub unsafe fn close<T>(&self, on: &Communicator, was_aborted: bool, end: impl Fn() -> T) -> T {
        if self.address == 0 {
            return end();
        }
        let functions = &on.nccl().functions;
        // SAFETY: the caller's promise. An aborted communicator takes no more calls.
        unsafe {
            if self.handle != 0 && !was_aborted {
                (functions.ncclCommWindowDeregister)(on.handle(), self.handle as *mut c_void);
            }
            let ended = end();
            (functions.ncclMemFree)(self.address);
            ended
        }
    }
}

/// Succeeds on all members or on none. The staging buffer may be busy, so this uses host memory.
///
/// # Safety
/// As for [`Communicator::queue`].
unsafe fn all_succeeded(on: &Communicator, mine: Result<()>) -> Result<Result<()>> {
    let (words, bytes) = (on.page.words(), size_of::<u32>());
    let address = on.page.address() + (STATUS_WORD * bytes) as u64;
    let transfer = Transfer { from: address, to: address, bytes };
    let step = Step::AllReduce(transfer, Reduction { dtype: DataType::Int32, op: ReduceOp::Sum });
    words.0[STATUS_WORD].store(mine.is_err().into(), Ordering::SeqCst);
    // SAFETY: the caller's promise, and the step ends before this returns.
    on.stream.complete(|stream| unsafe { on.queue(step, stream) })?;
    Ok(mine.and(match words.0[STATUS_WORD].load(Ordering::SeqCst) {
        0 => Ok(()),
        _ => Err(Error::environment("another rank has no window; its log says why")),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_recent_nccl_on_one_machine_tries_for_a_window() {
        assert_eq!(obstacle(Version(23007), true), None);
        assert!(obstacle(Version(23004), true).unwrap().contains("2.30.7 or later"));
        assert!(obstacle(Version(23207), false).unwrap().contains("several machines"));
    }
}
