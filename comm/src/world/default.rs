//! The process-wide default world, which acts for the launcher's. Torch-TensorRT makes execution
//! contexts itself, so `mdtrt.torch` changes their ranks by changing this default.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{World, lock};

static CHOSEN: Mutex<Option<World>> = Mutex::new(None);
/// Changed under the lock, and read without it by every call.
static CHOICES: AtomicU64 = AtomicU64::new(0);

/// One call of [`choose`].
#[derive(Clone, Copy)]
pub(crate) struct Choice(u64);

impl Choice {
    pub fn is_past(self) -> bool {
        self.0 != CHOICES.load(Ordering::Acquire)
    }
}

pub(crate) fn choose(world: Option<World>) {
    let mut chosen = lock(&CHOSEN);
    let previous = std::mem::replace(&mut *chosen, world);
    CHOICES.fetch_add(1, Ordering::Release);
    // The last handle on a world closes its channels, which may take a while.
    drop(chosen);
    drop(previous);
}

pub(crate) fn chosen() -> (Option<World>, Choice) {
    let chosen = lock(&CHOSEN);
    (chosen.clone(), Choice(CHOICES.load(Ordering::Acquire)))
}
