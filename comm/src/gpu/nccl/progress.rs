//! What the guard's kernels have told the host, and the host's word to them.

use std::mem::offset_of;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use mdtrt_kernels::{FAILED, GuardStatus, HEALTHY, REVOKED};

use crate::call::header::{self, unpack};
use crate::gpu::cuda::Words;
use crate::{Group, Header, lock};

pub(super) struct Progress {
    page: Arc<Words>,
    members: Vec<u32>,
    /// The groups that calls have used, if their order code does not give their order.
    groups: Mutex<Vec<Group>>,
}

impl Progress {
    pub fn new(page: Arc<Words>, members: Vec<u32>) -> Self {
        Self { page, members, groups: Mutex::default() }
    }

    /// Makes the headers of `group`'s calls readable.
    pub fn remember(&self, group: &Group) {
        let mut groups = lock(&self.groups);
        if !group.is_ascending() && groups.iter().all(|it| it.order_code() != group.order_code()) {
            groups.push(group.clone());
        }
    }

    /// The number of the call that the GPU is in, or has failed in.
    pub fn call(&self) -> Option<u64> {
        // In this order, a call that ends meanwhile is not taken for one that runs.
        let call = self.page.read_wide(offset_of!(GuardStatus, call));
        (self.page.read(offset_of!(GuardStatus, last_ended)) != [call as u32]).then_some(call)
    }

    /// That call's header. It is whole only once the call has lasted a moment.
    pub fn header(&self) -> Option<Header> {
        self.unpack(self.page.read(offset_of!(GuardStatus, header)))
    }

    pub fn unpack(&self, words: header::Words) -> Option<Header> {
        unpack(words, |code| {
            let groups = lock(&self.groups);
            let known = groups.iter().find(|group| group.order_code() == code);
            known.map(|it| it.ranks().into()).or_else(|| Group::decode_order(code, &self.members))
        })
    }

    /// 0 or a `FAULT_*`.
    pub fn fault(&self) -> u32 {
        self.page.at(offset_of!(GuardStatus, fault)).load(Ordering::Acquire)
    }

    /// Makes the call that is running, and all later ones, poison their outputs.
    pub fn halt(&self) {
        let health = self.page.at(offset_of!(GuardStatus, health));
        let _ = health.compare_exchange(HEALTHY, FAILED, Ordering::SeqCst, Ordering::SeqCst);
    }

    /// The same, and they report that the world was rebound.
    pub fn revoke(&self) {
        self.page.at(offset_of!(GuardStatus, health)).store(REVOKED, Ordering::SeqCst);
    }
}
