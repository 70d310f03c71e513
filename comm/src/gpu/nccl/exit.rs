//! Keeps our threads out of NCCL while `exit` dismantles it and CUDA under them.

use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use crate::gpu::wait_until;

/// NCCL's threads may still be sending a call's last bytes when its kernel has ended.
const LEAST_WAIT: Duration = Duration::from_millis(50);
const MOST_WAIT: Duration = Duration::from_millis(1500);

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
static WORKING: AtomicUsize = AtomicUsize::new(0);

/// Call this after NCCL has registered its own exit handlers, since the last one runs first.
pub(super) fn register() {
    extern "C" fn at_exit() {
        HAS_BEGUN.store(true, SeqCst);
        std::thread::sleep(LEAST_WAIT);
        wait_until(MOST_WAIT - LEAST_WAIT, || WORKING.load(SeqCst) == 0);
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: this library is never unloaded.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(at_exit) });
}

pub(super) fn has_begun() -> bool {
    HAS_BEGUN.load(SeqCst)
}

/// Runs `work`, unless the process is exiting. Then what it holds is left to the system.
pub(super) fn unless_begun(work: impl FnOnce()) {
    WORKING.fetch_add(1, SeqCst);
    if has_begun() {
        std::mem::forget(work);
    } else {
        work();
    }
    WORKING.fetch_sub(1, SeqCst);
}
