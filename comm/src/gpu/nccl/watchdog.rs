//! The threads that make the NCCL calls which may never return, so that the caller's makes none.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::communicator::Communicator;
use super::exit;
use super::library::Id;
use super::monitor::Monitor;
use crate::gpu::wait_until;
use crate::health::Health;
use crate::rendezvous::Observer;
use crate::{Error, Result, lock};

const POLL: Duration = Duration::from_millis(50);
/// Between a failure and the abort. Peers hear of it before they get the aborted kernels' data, and
/// a call that had just passed its check of the group's health leaves NCCL.
const ABORT_DELAY: Duration = Duration::from_millis(500);
/// Between the last use and freeing. Most processes exit in that time, and then need not wait for
/// NCCL, which crashes if `exit` dismantles CUDA while it frees.
const FREE_DELAY: Duration = Duration::from_secs(3);
/// Freeing takes about half a second, unless it waits for a member that has not closed.
const FREE_TIMEOUT: Duration = Duration::from_secs(5);

/// A watchdog, and a sender whose end cuts its [`FREE_DELAY`] short.
type Watchdog = (JoinHandle<()>, Option<Sender<()>>);

/// Those of closed channels.
static CLOSED: Mutex<Vec<Watchdog>> = Mutex::new(Vec::new());

/// A communicator that is aborted if its group fails, and freed in the background after `drop`.
pub(super) struct Watched {
    // Dropped first, so that the watchdog's is the last handle: freeing GPU memory waits for the GPU.
    pub communicator: Arc<Communicator>,
    _open: Sender<()>,
    watchdog: Option<Watchdog>,
}

impl Drop for Watched {
    fn drop(&mut self) {
        let mut closed = lock(&CLOSED);
        closed.retain(|(thread, _)| !thread.is_finished());
        closed.extend(self.watchdog.take());
    }
}

/// Has the communicators of closed channels freed now, and waits a while for that.
pub(super) fn free_closed() {
    // They stay listed meanwhile, so that the members of other groups wait too.
    wait_until(FREE_TIMEOUT, || {
        let mut closed = lock(&CLOSED);
        closed.iter_mut().for_each(|(_, delay)| *delay = None);
        closed.iter().all(|(thread, _)| thread.is_finished())
    });
    // One that is stuck must not hold up every later set-up.
    lock(&CLOSED).retain(|(_, delay)| delay.is_some());
}

/// Joins the other members, unless `monitor` gives up first.
pub(super) fn start(communicator: Communicator, id: Id, monitor: &Arc<Monitor>) -> Result<Watched> {
    let communicator = Arc::new(communicator);
    let ((open, closed), (delay, delay_ended)) = (mpsc::channel(), mpsc::channel());
    let (joining, joined) = mpsc::channel::<()>();
    let (watched, observer) = (communicator.clone(), monitor.clone());
    let thread = spawn("mdtrt-nccl", move || {
        let (joiner, reporter) = (watched.clone(), observer.clone());
        let joiner = spawn("mdtrt-nccl-join", move || {
            let _ = reporter.end(joiner.join(id, &reporter.health));
            drop(joining);
        });
        match joiner {
            Ok(joiner) => watch(watched, &observer, joiner, [closed, delay_ended]),
            Err(error) => drop(observer.end(Err(error))),
        }
    })?;

    let watched = Watched { communicator, _open: open, watchdog: Some((thread, Some(delay))) };
    while monitor.is_in_set_up() && monitor.health.check().is_ok() {
        let _ = joined.recv_timeout(POLL);
        // A lone member has no watcher to do this.
        monitor.tick();
    }
    monitor.health.check().map(|()| watched)
}

/// Does `work` on a thread of its own, and leaves it there if the group fails first.
pub(super) fn run_apart<T: Send + 'static>(
    name: &str,
    health: &Health,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, outcome) = mpsc::channel();
    spawn(name, move || exit::unless_begun(move || drop(sender.send(work()))))?;
    loop {
        match outcome.recv_timeout(POLL) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Timeout) => health.check()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::environment(format!("the thread {name} panicked")));
            }
        }
    }
}

fn watch(
    communicator: Arc<Communicator>,
    monitor: &Monitor,
    joiner: JoinHandle<()>,
    [closed, delay_ended]: [Receiver<()>; 2],
) {
    let has_failed = || monitor.health.check().is_err();
    while closed.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) && !has_failed() {
        if joiner.is_finished() && !exit::has_begun() && monitor.nccl_error.get().is_none() {
            let _ = communicator.check().map_err(|error| monitor.nccl_error.set(error));
        }
    }
    let aborts = has_failed();
    if aborts {
        monitor.progress.halt();
        thread::sleep(ABORT_DELAY);
        while !communicator.can_abort() && !joiner.is_finished() {
            thread::sleep(POLL);
        }
        // SAFETY: a failed channel begins no more calls, and `free` follows.
        unsafe { communicator.abort() };
    }
    let _ = (joiner.join(), closed.recv(), delay_ended.recv_timeout(FREE_DELAY));
    // SAFETY: the transport, its queued calls and its graphs are all gone.
    exit::unless_begun(move || unsafe { communicator.free(aborts) });
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    // NCCL's set-up keeps large tables on the stack, and expects the system's usual size.
    let thread = thread::Builder::new().name(name.into()).stack_size(8 << 20).spawn(work);
    thread.map_err(|error| Error::environment(format!("cannot start {name}: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_is_stuck_holds_its_caller_only_until_the_group_fails() {
        let (health, (_stuck, until)) = (Arc::new(Health::default()), mpsc::channel::<()>());
        assert_eq!(run_apart("quick", &health, || Ok(7)), Ok(7));
        let its_health = health.clone();
        let outcome = run_apart("stuck", &health, move || {
            its_health.fail(Error::group_failed("rank 1 has died"));
            let _ = until.recv_timeout(Duration::from_secs(20));
            Ok(())
        });
        assert_eq!(outcome.unwrap_err().to_string(), "rank 1 has died");
    }
}
