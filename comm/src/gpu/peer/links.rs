//! A member's end of a group's buffers, and the routes that its kernels take over them.

use std::mem::offset_of;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mdtrt_kernels::{Counters, LINE_BYTES, MAILBOXES_AT, Route, SLOTS};

use super::mappings::{COUNTERS_AT, Mappings, PHASES_AT, boards_at};
use crate::gpu::cuda::{HostPage, Mapping, Module, PrivateStream};
use crate::gpu::gemm::WORKSPACE_BYTES;
use crate::gpu::launch::poison_word;
use crate::gpu::plan::{Fabric, Plan, Planner};
use crate::gpu::{Gpu, all_succeed, shares_contexts, shares_gpus};
use crate::rendezvous::Mesh;
use crate::{CallLayout, ChannelKey, Group, Result, Settings};

/// All that a member's kernels use.
pub(in crate::gpu) struct PeerBuffers {
    pub(super) module: Arc<Module>,
    pub(super) planner: Planner,
    pub(super) status: HostPage,
    pub(super) timeout: Duration,
    /// Whether any two members are on one GPU.
    pub(super) shares_gpus: bool,
    /// The most blocks that may wait for members who have not reached the call.
    pub(super) waiting_blocks: u32,
    /// cuBLASLt's, from the channel's first GEMM.
    workspace: OnceLock<Mapping>,
    pub(super) mappings: Mappings,
    index: usize,
    /// [`Self::slots`] of the members in ascending order, by the logarithm of the lines per rank.
    usual_slots: [OnceLock<Route>; SLOTS.ilog2() as usize],
    /// See [`Self::keep`].
    unused: Vec<PeerBuffers>,
}

impl PeerBuffers {
    /// For up to [`SLOTS`] members on one machine. All get the same inner error. Runs within the
    /// module's context.
    pub(super) fn new(
        mesh: &mut Mesh,
        key: &ChannelKey,
        module: &Arc<Module>,
        gpus: &[Gpu],
        fabric: Fabric,
        settings: &Settings,
    ) -> Result<Result<Self>> {
        // Half, so that two channels always fit.
        let room = |gpu: &Gpu| (gpu.resident_warps / 2).min(fabric.most_warps(settings));
        let planner = Planner {
            members: gpus.len() as u32,
            warps: least_share(gpus, room).max(1),
            has_clusters: gpus.iter().all(|gpu| gpu.has_clusters) && !settings.test_no_clusters,
            fabric,
            oneshot_bytes: settings.oneshot_bytes,
        };
        let mappings = match Mappings::share(mesh, module.context(), &planner, settings)? {
            Ok(mappings) => mappings,
            Err(reason) => return Ok(Err(reason)),
        };
        #[cfg(test)]
        let mappings = tests::cut::apply(mappings, mesh.index(), fabric);
        let (status, _) = all_succeed!(mesh, HostPage::new(module.context()), |_| ());
        Ok(Ok(Self {
            module: module.clone(),
            planner,
            status,
            timeout: settings.timeout,
            shares_gpus: shares_gpus(gpus),
            waiting_blocks: waiting_blocks(key, gpus),
            workspace: OnceLock::new(),
            mappings,
            index: mesh.index(),
            usual_slots: Default::default(),
            unused: Vec::new(),
        }))
    }

    /// Holds buffers that were not chosen. Freeing pinned memory can wait for another channel's kernel,
    /// which may be waiting for a member that is still meeting this one.
    pub(super) fn keep(&mut self, unused: impl Iterator<Item = Self>) {
        self.unused.extend(unused);
    }

    /// The address of the workspace. Runs within [`CudaContext::with_relaxed_capture`].
    ///
    /// [`CudaContext::with_relaxed_capture`]: crate::gpu::cuda::CudaContext::with_relaxed_capture
    pub(super) fn workspace(&self) -> Result<u64> {
        if let Some(workspace) = self.workspace.get() {
            return Ok(workspace.address());
        }
        let workspace = Mapping::private(self.module.context().device()?, WORKSPACE_BYTES)?;
        Ok(self.workspace.get_or_init(|| workspace).address())
    }

    /// Sets [`Counters::health`], which fails every later kernel on these buffers.
    pub(super) fn close(&self, health: u32) -> Result<()> {
        let (own, at) = (&self.mappings.own, COUNTERS_AT + offset_of!(Counters, health));
        self.module.context().with_relaxed_capture(|| PrivateStream::new()?.set(own, at, 1, health))
    }

    /// All but the call's header and its token.
    pub(super) fn route(&self, layout: &CallLayout, plan: &Plan) -> Route {
        let slots = || self.slots(&layout.group, plan.lines_per_rank);
        let slots = match layout.group.is_ascending() {
            true => self.usual_slots[plan.lines_per_rank.ilog2() as usize].get_or_init(slots),
            false => &slots(),
        };
        Route {
            timeout_ns: self.timeout.as_nanos().try_into().unwrap_or(u64::MAX),
            writes_once: self.planner.writes_once(layout.desc.collective).into(),
            eager_polls: self.planner.eager_polls(plan),
            stays_in_cache: self.planner.stays_in_cache(plan).into(),
            poison: poison_word(layout.desc.dtype),
            ..*slots
        }
    }

    /// The part of a route that depends only on the group's order and the lines per rank.
    fn slots(&self, group: &Group, lines_per_rank: u32) -> Route {
        let (own, shared) = (self.mappings.own.address(), &self.mappings.shared);
        let mailbox_slots = self.planner.max_lines_per_rank();
        let mut route = Route {
            mailboxes: shared[self.index] + u64::from(MAILBOXES_AT),
            boards: own + boards_at(&self.planner) as u64,
            index: self.index as u32,
            phases: own + PHASES_AT as u64,
            counters: own + COUNTERS_AT as u64,
            status: self.status.address(),
            members: self.planner.members,
            member_shift: mailbox_slots.ilog2(),
            lines_per_rank,
            ..Route::default()
        };

        // Mailbox slots follow member indices, not positions, so that members who disagree on the order
        // still find each other's line headers.
        let (mut slot, mut taken) = (0, 0u32);
        for (position, member) in group.member_indices().enumerate() {
            let mailboxes = shared[member] + u64::from(MAILBOXES_AT);
            route.first_slots |= 1 << slot;
            if member == self.index {
                route.position = position as u32;
            } else {
                route.remote_mailbox_slots |= 1 << (member as u32 * mailbox_slots);
            }
            for nth in 0..lines_per_rank {
                route.line_out[slot] = mailboxes + u64::from(nth * LINE_BYTES);
                route.mailbox_slot[slot] = member as u32 * mailbox_slots + nth;
                route.common_in[slot] =
                    mailboxes + u64::from(route.mailbox_slot[slot] * LINE_BYTES);
                route.remote_slots |= u16::from(member != self.index) << slot;
                taken |= 1 << route.mailbox_slot[slot];
                slot += 1;
            }
        }
        if self.planner.rotates() {
            route.last_slots = (1 << (route.position * lines_per_rank)) - 1;
        }
        // Idle slots take the idle mailbox slots, so that none of those passes for a slot in use.
        for mailbox_slot in &mut route.mailbox_slot[slot..] {
            *mailbox_slot = taken.trailing_ones();
            taken |= 1 << *mailbox_slot;
        }
        route
    }
}

/// Ranks may launch two engines in opposite orders, and a grid that waits on every multiprocessor
/// keeps out the other engine's large kernels. It is enough that one of the two leaves room, so the
/// default channel is spared the cost. Where ranks share a context, that one's grid keeps out every
/// rank's kernels, so there is nothing to gain.
fn waiting_blocks(key: &ChannelKey, gpus: &[Gpu]) -> u32 {
    if (key.channel, key.context_index) == (0, 0) || shares_contexts(gpus) {
        return u32::MAX;
    }
    (least_share(gpus, |gpu| gpu.multiprocessors) / 4).max(1)
}

/// The smallest member's part of what its GPU `has`.
fn least_share(gpus: &[Gpu], has: impl Fn(&Gpu) -> u32) -> u32 {
    let share =
        |gpu: &Gpu| has(gpu) / gpus.iter().filter(|other| other.uuid == gpu.uuid).count() as u32;
    gpus.iter().map(share).min().unwrap_or(0)
}

#[cfg(test)]
mod tests;
