//! Decides when a call that NCCL has not finished never will, and says why. It makes no CUDA or NCCL
//! call.
//!
//! A member that has waited for a while tells the others where. One that waits in the same call with
//! another header disagrees, and one that says nothing is late. Calls that go well pay nothing.

use std::sync::{Arc, Mutex, OnceLock};
use std::thread::sleep;
use std::time::{Duration, Instant};

use mdtrt_kernels::{FAULT_IN_USE, FAULT_MISMATCH, FAULT_REVOKED};

use super::exit;
use super::progress::Progress;
use crate::call::header;
use crate::failure::{Departure, Fault};
use crate::gpu::cuda::Words;
use crate::gpu::wait_until;
use crate::health::Health;
use crate::rendezvous::{Observer, Waiting};
use crate::transport::StaleGraphs;
use crate::{Error, Result, Settings, lock, settings};

/// How long a call waits before the others hear of it.
const ANNOUNCE_DELAY: Duration = Duration::from_millis(300);
/// How long a call may take to end after a member has finished it and left.
const DEPARTURE_TIMEOUT: Duration = Duration::from_millis(800);
/// How long calls may still end well after a member has failed. Then it aborts, and its kernels may
/// send rubbish, which would let a call end as if it were well.
const FAILURE_TIMEOUT: Duration = Duration::from_millis(150);
/// How long the others have to send their headers, once the guard has found that records differ.
const HEADER_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Monitor {
    pub health: Arc<Health>,
    /// Why NCCL's own threads gave up, if they did.
    pub nccl_error: OnceLock<Error>,
    pub progress: Progress,
    members: Vec<u32>,
    rank: u32,
    settings: Settings,
    /// What the host is doing in NCCL, and since when. NCCL waits there to make a connection.
    host: Mutex<Option<(Activity, Instant)>>,
    /// The GPU's call and fault at the last tick, and when they were first seen.
    gpu: Mutex<Option<((u64, u32), Instant)>>,
    /// Where this member has waited long enough to say so.
    own_wait: Mutex<Option<Waiting>>,
    /// The same of the others, by member index.
    waits: Mutex<Vec<Option<Waiting>>>,
    /// The first member to leave.
    left: OnceLock<(Fault, Instant)>,
    /// The first member to fail.
    failed: OnceLock<(Fault, Instant)>,
    /// The channel's own health has ended quietly by the time a stale graph is replayed.
    replays: Health,
}

#[derive(Clone, Copy)]
enum Activity {
    SetUp,
    Queuing(header::Words),
}

impl Monitor {
    /// Starts in set-up.
    pub fn new(
        members: Vec<u32>,
        rank: u32,
        page: Arc<Words>,
        health: Arc<Health>,
        settings: &Settings,
    ) -> Self {
        Self {
            health,
            nccl_error: OnceLock::new(),
            progress: Progress::new(page, members.clone()),
            waits: Mutex::new(vec![None; members.len()]),
            members,
            rank,
            settings: settings.clone(),
            host: Mutex::new(Some((Activity::SetUp, Instant::now()))),
            gpu: Mutex::default(),
            own_wait: Mutex::default(),
            left: OnceLock::new(),
            failed: OnceLock::new(),
            replays: Health::default(),
        }
    }

    pub fn is_in_set_up(&self) -> bool {
        matches!(*lock(&self.host), Some((Activity::SetUp, _)))
    }

    /// Watches `queue`, the host's part of the call with this header. A failure leaves the members
    /// out of step, so it fails the group.
    pub fn queue(&self, header: header::Words, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        *lock(&self.host) = Some((Activity::Queuing(header), Instant::now()));
        self.end(queue())
    }

    /// Fails once a member has left, since no new call can end then.
    pub fn check_presence(&self) -> Result<()> {
        self.left.get().map_or(Ok(()), |(fault, _)| Err(Error::group_failed(fault.to_string())))
    }

    /// Ends set-up, or the host's part of a call.
    pub fn end(&self, outcome: Result<()>) -> Result<()> {
        if let Err(error) = outcome {
            // NCCL often notices a lost member first, but cannot name it. And only the GPU can say
            // which call this is, since it alone counts replays.
            sleep(Duration::from_millis(50));
            let is_known = || self.is_in_set_up() || self.progress.call().is_some();
            wait_until(Duration::from_millis(500), || is_known() || self.health.check().is_err());
            let own = Fault::Other(error.to_string());
            self.fail(self.left.get().map_or(&own, |(fault, _)| fault));
        }
        *lock(&self.host) = None;
        self.health.check()
    }

    /// Fails the channel if the guard has reported a fault. After a mismatch this waits for the
    /// watcher, which gets the other side.
    pub fn check(&self) -> Result<()> {
        match self.progress.fault() {
            0 => Ok(()),
            FAULT_REVOKED => self.check_replays(),
            FAULT_IN_USE => Err(self.fail(&Fault::InUse)),
            _ => {
                wait_until(2 * HEADER_TIMEOUT, || self.health.check().is_err());
                Err(self.fail(&self.unexplained_mismatch()))
            }
        }
    }

    fn inspect(&self, now: Instant) {
        let (gpu, host) = (self.observe_gpu(now), *lock(&self.host));
        let host = host.map(|(activity, since)| (activity, now.saturating_duration_since(since)));
        // A short timeout must leave time to hear who else waits.
        let delay = ANNOUNCE_DELAY.min(self.settings.timeout / 3);
        let is_mismatch = self.progress.fault() == FAULT_MISMATCH;
        let own_wait = match (gpu, host) {
            (Some((call, waited)), _) if waited >= delay || is_mismatch => {
                // If the call has ended meanwhile, the header may be the next one's.
                let header = self.progress.header().filter(|_| self.progress.call() == Some(call));
                header.map(|header| Waiting::OnGpu(call, header.into()))
            }
            (_, Some((_, waited))) if waited >= delay => Some(Waiting::OnHost),
            _ => None,
        };
        let has_peer_failed = |(_, when): &&(_, Instant)| now - *when >= FAILURE_TIMEOUT;
        let fault = (self.progress.fault() == FAULT_IN_USE).then_some(Fault::InUse);
        let fault = fault
            .or_else(|| self.mismatch(own_wait.as_ref()?))
            .or_else(|| self.failed.get().filter(has_peer_failed).map(|(fault, _)| fault.clone()))
            .or_else(|| match gpu? {
                (_, waited) if is_mismatch => {
                    (waited >= HEADER_TIMEOUT).then(|| self.unexplained_mismatch())
                }
                (call, waited) => self.verdict(Some(call), waited, now),
            })
            .or_else(|| self.verdict(None, host?.1, now));
        *lock(&self.own_wait) = own_wait;
        fault.map(|fault| self.fail(&fault));
    }

    /// The call that the GPU is in, and how long nothing has changed.
    fn observe_gpu(&self, now: Instant) -> Option<(u64, Duration)> {
        let mut seen = lock(&self.gpu);
        *seen = self.progress.call().map(|call| {
            let state = (call, self.progress.fault());
            seen.filter(|(before, _)| *before == state).unwrap_or((state, now))
        });
        seen.map(|((call, _), since)| (call, now - since))
    }

    fn mismatch(&self, own_wait: &Waiting) -> Option<Fault> {
        let Waiting::OnGpu(call, mine) = own_wait else { return None };
        lock(&self.waits).iter().zip(&self.members).find_map(|(wait, &other)| match wait {
            Some(Waiting::OnGpu(their_call, theirs)) if their_call == call && theirs != mine => {
                Some(Fault::Mismatch { other, theirs: Some(Box::new((**theirs).clone())) })
            }
            _ => None,
        })
    }

    /// A member that has ended sends old records.
    fn unexplained_mismatch(&self) -> Fault {
        let differs = || {
            let cause = "another rank made another call, and did not say which; `mdtrt inspect` \
                         compares their engines";
            Fault::Other(cause.into())
        };
        self.failed.get().or(self.left.get()).map_or_else(differs, |(fault, _)| fault.clone())
    }

    /// On a wait of the GPU in `call`, or of the host.
    fn verdict(&self, call: Option<u64>, waited: Duration, now: Instant) -> Option<Fault> {
        if let Some((fault, when)) = self.left.get() {
            return (waited.min(now - *when) >= DEPARTURE_TIMEOUT).then(|| fault.clone());
        }
        let in_nccl = |setting| {
            Fault::Other(format!(
                "timed out after {:.1} s inside NCCL, which every rank has reached; \
                 NCCL_DEBUG=WARN may say why. If the network is only slow, raise {setting}",
                waited.as_secs_f64()
            ))
        };
        if self.is_in_set_up() {
            let is_late = waited >= self.settings.connect_timeout;
            return is_late.then(|| in_nccl(settings::CONNECT_TIMEOUT));
        }
        if waited >= self.settings.timeout {
            let late = self.late_rank(call).map(|missing| Fault::Timeout { missing, waited });
            return Some(late.unwrap_or_else(|| in_nccl(settings::TIMEOUT)));
        }
        let exiting = exit::has_begun().then(|| "the process is exiting".to_owned());
        let cause = self.nccl_error.get().map(Error::to_string).or(exiting);
        cause.filter(|_| waited >= DEPARTURE_TIMEOUT).map(Fault::Other)
    }

    /// One that is not waiting, or else one that waits short of `call`.
    fn late_rank(&self, call: Option<u64>) -> Option<u32> {
        let waits = lock(&self.waits);
        let others = || waits.iter().zip(&self.members).filter(|(_, rank)| **rank != self.rank);
        let is_behind = |wait: &Option<Waiting>| match wait {
            Some(Waiting::OnGpu(theirs, _)) => call.is_none_or(|call| *theirs < call),
            _ => call.is_some(),
        };
        let late = others().find(|(wait, _)| wait.is_none());
        late.or_else(|| others().find(|(wait, _)| is_behind(wait))).map(|(_, &rank)| rank)
    }

    fn fail(&self, fault: &Fault) -> Error {
        let (rank, host) = (self.rank, *lock(&self.host));
        let on_gpu = self.progress.call().zip(self.progress.header());
        let place = || match host {
            Some((Activity::SetUp, _)) => Some("setting up NCCL".to_owned()),
            Some((Activity::Queuing(words), _)) => {
                self.progress.unpack(words).map(|header| format!("queuing {header}"))
            }
            None => None,
        };
        let error = self.health.fail(match on_gpu {
            Some((call, header)) => fault.describe(rank, call, &header),
            None => {
                let place = place().unwrap_or_else(|| "on NCCL".into());
                Error::group_failed(format!("rank {rank}, {place}: {fault}"))
            }
        });
        self.progress.halt();
        error
    }
}

impl StaleGraphs for Monitor {
    fn check_replays(&self) -> Result<()> {
        if self.progress.fault() != FAULT_REVOKED {
            return Ok(());
        }
        let message = format!("rank {}, in a graph: {}", self.rank, Fault::Rebound);
        Err(self.replays.fail(Error::group_failed(message)))
    }
}

impl Observer for Monitor {
    fn member_left(&self, index: usize, how: Departure) {
        let has_failed = matches!(how, Departure::Failed(_));
        let fault = Fault::Left { missing: self.members[index], how };
        if has_failed {
            let _ = self.failed.set((fault.clone(), Instant::now()));
        }
        let _ = self.left.set((fault, Instant::now()));
    }

    fn tick(&self) {
        self.inspect(Instant::now());
        let _ = self.check_replays();
    }

    fn waiting(&self) -> Option<Waiting> {
        lock(&self.own_wait).clone()
    }

    fn member_waits(&self, index: usize, waiting: Option<Waiting>) {
        lock(&self.waits)[index] = waiting;
    }

    fn is_in_call(&self) -> bool {
        self.progress.call().is_some()
    }
}

#[cfg(test)]
mod tests;
