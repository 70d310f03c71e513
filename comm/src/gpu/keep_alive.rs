//! Keeps a channel's GPU resources until the last queued call and captured graph is done with them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use super::cuda::{Capture, CudaContext, Event};
use super::wait_until;
use crate::rendezvous::Watch;
use crate::{Error, Result, Stream, lock};

/// How long closing a channel waits for its queued calls, before leaving them to finish alone.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// What could not be freed when its owner went, with the work that must end first.
type Deferred = (Option<Event>, Box<dyn Send>);
static DEFERRED: Mutex<Vec<Deferred>> = Mutex::new(Vec::new());

/// Frees what earlier channels left behind, if it is idle now.
pub(super) fn collect() {
    loop {
        // No driver call holds the lock, because a thread of the driver takes it when a graph ends.
        let all = std::mem::take(&mut *lock(&DEFERRED));
        let is_busy = |(work, _): &Deferred| work.as_ref().is_some_and(Event::is_pending);
        let (busy, idle): (Vec<_>, Vec<_>) = all.into_iter().partition(is_busy);
        lock(&DEFERRED).extend(busy);
        // Dropping these can leave more to free.
        if idle.is_empty() {
            return;
        }
    }
}

/// A transport's hold on its `Resources`.
pub(super) struct KeepAlive<Resources: Send + Sync + 'static> {
    context: CudaContext,
    /// `None` only during `drop`. The event follows the last call that was not captured.
    held: Option<(Arc<Shared<Resources>>, Event)>,
    last_capture: AtomicU64,
}

/// Shared with graphs. While it lives, peers see this member as present.
struct Shared<Resources: Send + 'static> {
    resources: Option<Resources>,
    _watch: Watch,
}

impl<Resources: Send + Sync + 'static> KeepAlive<Resources> {
    pub fn new(context: CudaContext, resources: Resources, watch: Watch) -> Result<Self> {
        let shared = Arc::new(Shared { resources: Some(resources), _watch: watch });
        let held = Some((shared, Event::new(context)?));
        Ok(Self { context, held, last_capture: u64::MAX.into() })
    }

    pub fn resources(&self) -> &Resources {
        self.held().0.resources.as_ref().expect("present until dropped")
    }

    fn held(&self) -> &(Arc<Shared<Resources>>, Event) {
        self.held.as_ref().expect("present until dropped")
    }

    /// Runs `queue` in the stream's context. The resources outlive what it puts on `stream`.
    pub fn queue(
        &self,
        stream: Stream,
        queue: impl FnOnce(&Resources) -> Result<()>,
    ) -> Result<()> {
        if CudaContext::of(stream)? != self.context {
            return Err(Error::invalid(
                "the stream belongs to another GPU or CUDA context than the channel's first call; \
                 use that context's streams, or give this engine another `channel`",
            ));
        }
        let _entered = self.context.enter()?;
        let (shared, last_call) = self.held();
        let Some(capture) = Capture::of(stream)? else {
            return queue(self.resources()).and(last_call.record(stream));
        };
        if self.last_capture.load(Ordering::Relaxed) != capture.id {
            capture.keep(shared.clone())?;
            self.last_capture.store(capture.id, Ordering::Relaxed);
        }
        queue(self.resources())
    }
}

impl<Resources: Send + Sync + 'static> Drop for KeepAlive<Resources> {
    fn drop(&mut self) {
        let Some((shared, last_call)) = self.held.take() else { return };
        wait_until(CLOSE_TIMEOUT, || !last_call.is_pending());
        let (is_pending, token) = (last_call.is_pending(), Arc::new(()));
        let deferred = Arc::downgrade(&token);
        lock(&DEFERRED).push((Some(last_call), Box::new((shared, token))));
        collect();
        if is_pending {
            // Peers hear that this member has left only once its call has ended.
            let _ = thread::Builder::new()
                .name("mdtrt-collect".into())
                .spawn(|| collect_until_gone(deferred));
        }
    }
}

fn collect_until_gone(deferred: Weak<()>) {
    while deferred.strong_count() > 0 {
        thread::sleep(Duration::from_millis(50));
        collect();
    }
}

impl<Resources: Send + 'static> Drop for Shared<Resources> {
    /// A graph's end runs this on a thread that may not call CUDA, so freeing is left to `collect`.
    fn drop(&mut self) {
        lock(&DEFERRED).push((None, Box::new(self.resources.take())));
    }
}
