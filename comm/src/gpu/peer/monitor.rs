//! The host's side of the status page: tells kernels who left, and turns their faults into errors.
//! It makes no CUDA call, so it works whatever state the GPU is in.

use std::mem::offset_of;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mdtrt_kernels::{
    FAULT_IN_USE, FAULT_LEFT, FAULT_MISMATCH, FAULT_REVOKED, FAULT_TIMEOUT, HOST_FAILED, Status,
};

use super::PeerBuffers;
use crate::call::header::unpack;
use crate::failure::{Departure, Fault};
use crate::gpu::cuda::Words;
use crate::health::Health;
use crate::rendezvous::{Mesh, Observer};
use crate::transport::StaleGraphs;
use crate::{Error, Group, Result};

pub(super) struct Monitor {
    status: Arc<Words>,
    members: Vec<u32>,
    rank: u32,
    timeout: Duration,
    departures: Vec<OnceLock<Departure>>,
    health: Arc<Health>,
    /// The channel's own health has ended quietly by the time a stale graph is replayed.
    replays: Health,
}

impl Monitor {
    pub fn new(buffers: &PeerBuffers, mesh: &Mesh, health: Arc<Health>) -> Self {
        Self {
            status: buffers.status.words(),
            members: mesh.members().to_vec(),
            rank: mesh.rank(),
            timeout: buffers.timeout,
            departures: vec![OnceLock::new(); mesh.members().len()],
            health,
            replays: Health::default(),
        }
    }

    /// Fails the channel if a kernel has reported a fault.
    pub fn check(&self) -> Result<()> {
        match self.fault() {
            0 => Ok(()),
            FAULT_REVOKED => Err(self.replays.fail(self.describe(FAULT_REVOKED))),
            code => Err(self.health.fail(self.describe(code))),
        }
    }

    fn fault(&self) -> u32 {
        self.status.at(offset_of!(Status, fault)).load(Ordering::Acquire)
    }

    fn describe(&self, code: u32) -> Error {
        let ranks_of = |code| Group::decode_order(code, &self.members);
        let header = |offset| unpack(self.status.read(offset), ranks_of);
        let [member] = self.status.read(offset_of!(Status, member));
        let (Some(mine), Some(&other)) =
            (header(offset_of!(Status, mine)), self.members.get(member as usize))
        else {
            return Error::group_failed("a kernel failed, and its report was overwritten");
        };
        let fault = match code {
            FAULT_TIMEOUT => Fault::Timeout { missing: other, waited: self.timeout },
            FAULT_LEFT => {
                let how = self.departures[member as usize].get().cloned();
                Fault::Left { missing: other, how: how.unwrap_or(Departure::Vanished) }
            }
            FAULT_MISMATCH => {
                let arrived = self.status.read(offset_of!(Status, has_theirs)) != [0];
                Fault::Mismatch {
                    other,
                    theirs: header(offset_of!(Status, theirs)).filter(|_| arrived).map(Box::new),
                }
            }
            FAULT_IN_USE => Fault::InUse,
            _ => Fault::Rebound,
        };
        fault.describe(self.rank, self.status.read_wide(offset_of!(Status, call)), &mine)
    }
}

impl StaleGraphs for Monitor {
    fn check_replays(&self) -> Result<()> {
        if self.fault() == FAULT_REVOKED { self.check() } else { Ok(()) }
    }
}

impl Observer for Monitor {
    fn member_left(&self, index: usize, how: Departure) {
        let _ = self.departures[index].set(how);
        self.status.at(offset_of!(Status, departed)).fetch_or(1 << index, Ordering::Release);
    }

    fn tick(&self) {
        let _ = self.check();
        // After a failure on the host, this member hears of no one, and no one sends to it.
        if self.health.check().is_err() {
            self.status.at(offset_of!(Status, departed)).store(HOST_FAILED, Ordering::Release);
        }
    }
}
