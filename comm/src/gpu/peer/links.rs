//! A member's end of a group's links, and the routes that its kernels take over them.

use std::mem::offset_of;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mdtrt_kernels::{Counters, LABEL_BYTES, LINE_BYTES, Route, SLOTS};

use super::buffers::{Buffers, COMPLAINT_BYTES, COMPLAINTS_AT, COUNTERS_AT, MAILBOXES_AT, TAGS_AT};
use crate::gpu::cuda::{HostPage, Mapping, Module, PrivateStream};
use crate::gpu::gemm::WORKSPACE_BYTES;
use crate::gpu::launch::poison_word;
use crate::gpu::plan::{Fabric, Plan, Planner};
use crate::gpu::{Gpu, all_succeed, shares_contexts, shares_gpus};
use crate::rendezvous::Mesh;
use crate::{CallLayout, ChannelKey, Group, Result, Settings};

/// All that a member's kernels use.
pub(in crate::gpu) struct Links {
    pub(super) module: Arc<Module>,
    pub(super) planner: Planner,
    pub(super) status: HostPage,
    pub(super) timeout: Duration,
    /// Whether any two members are on one GPU.
    pub(super) shares_gpus: bool,
    /// The most blocks that may wait for members who have not reached the call.
    pub(super) waiting_blocks: u32,
    /// cuBLASLt's, from the channel's first product.
    workspace: OnceLock<Mapping>,
    pub(super) buffers: Buffers,
    index: usize,
    /// [`Self::slots`] of the members in ascending order, by the logarithm of the depth.
    usual_slots: [OnceLock<Route>; SLOTS.ilog2() as usize],
    /// See [`Self::keep`].
    unused: Vec<Links>,
}

impl Links {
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
            has_clusters: gpus.iter().all(|gpu| gpu.has_clusters),
            fabric,
            oneshot_bytes: settings.oneshot_bytes,
        };
        let buffers = match Buffers::share(mesh, module.context(), &planner, settings)? {
            Ok(buffers) => buffers,
            Err(reason) => return Ok(Err(reason)),
        };
        #[cfg(test)]
        let buffers = tests::cut::apply(buffers, mesh.index(), fabric);
        let (status, _) = all_succeed!(mesh, HostPage::new(module.context()), |_| ());
        Ok(Ok(Self {
            module: module.clone(),
            planner,
            status,
            timeout: settings.timeout,
            shares_gpus: shares_gpus(gpus),
            waiting_blocks: waiting_blocks(key, gpus),
            workspace: OnceLock::new(),
            buffers,
            index: mesh.index(),
            usual_slots: Default::default(),
            unused: Vec::new(),
        }))
    }

    /// Holds links that were not chosen. Freeing pinned memory can wait for another channel's kernel,
    /// which may be waiting for a member that is still meeting this one.
    pub(super) fn keep(&mut self, unused: impl Iterator<Item = Self>) {
        self.unused.extend(unused);
    }

    /// The address of the workspace. Runs within [`Context::aside`].
    ///
    /// [`Context::aside`]: crate::gpu::cuda::Context::aside
    pub(super) fn workspace(&self) -> Result<u64> {
        if let Some(workspace) = self.workspace.get() {
            return Ok(workspace.address());
        }
        let workspace = Mapping::private(self.module.context().device()?, WORKSPACE_BYTES)?;
        Ok(self.workspace.get_or_init(|| workspace).address())
    }

    /// Sets [`Counters::health`], which fails every later kernel on these links.
    pub(super) fn close(&self, health: u32) -> Result<()> {
        let (own, at) = (&self.buffers.own, COUNTERS_AT + offset_of!(Counters, health));
        self.module.context().aside(|| PrivateStream::new()?.set(own, at, 1, health))
    }

    /// All but the call's header and its token.
    pub(super) fn route(&self, layout: &CallLayout, plan: &Plan) -> Route {
        let slots = || self.slots(&layout.group, plan.depth);
        let slots = match layout.group.is_ascending() {
            true => self.usual_slots[plan.depth.ilog2() as usize].get_or_init(slots),
            false => &slots(),
        };
        Route {
            timeout_ns: self.timeout.as_nanos().try_into().unwrap_or(u64::MAX),
            writes_once: self.planner.writes_once(layout.desc.collective).into(),
            eager_polls: self.planner.eager_polls(plan),
            poison: poison_word(layout.desc.dtype),
            ..*slots
        }
    }

    /// The part of a route that depends only on the group's order and the depth.
    fn slots(&self, group: &Group, depth: u32) -> Route {
        let (own, shared) = (self.buffers.own.address(), &self.buffers.shared);
        let places = self.planner.max_depth();
        let mut route = Route {
            mailboxes: shared[self.index] + MAILBOXES_AT as u64,
            complaints: shared[self.index] + COMPLAINTS_AT as u64,
            tags: own + TAGS_AT as u64,
            counters: own + COUNTERS_AT as u64,
            status: self.status.address(),
            members: self.planner.members,
            member_shift: places.ilog2(),
            depth,
            ..Route::default()
        };

        // Places follow member indices, not positions, so that members who disagree on the order
        // still find each other's labels.
        let (mut slot, mut taken) = (0, 0u32);
        for (position, member) in group.member_indices().enumerate() {
            let mailboxes = shared[member] + MAILBOXES_AT as u64;
            route.complaint_out[member] =
                shared[member] + (COMPLAINTS_AT + self.index * COMPLAINT_BYTES) as u64;
            route.first_slots |= 1 << slot;
            if member == self.index {
                route.position = position as u32;
            }
            for nth in 0..depth {
                let my_place = self.index as u32 * places + nth;
                route.line_out[slot] = mailboxes + u64::from(my_place * LINE_BYTES);
                route.label_out[slot] = mailboxes + u64::from(my_place * LABEL_BYTES);
                route.place[slot] = member as u32 * places + nth;
                route.common_in[slot] = mailboxes + u64::from(route.place[slot] * LINE_BYTES);
                route.remote_slots |= u32::from(member != self.index) << slot;
                taken |= 1 << route.place[slot];
                slot += 1;
            }
        }
        if self.planner.rotates() {
            route.last_slots = (1 << (route.position * depth)) - 1;
        }
        // Idle slots carry the other places' tags, since those change halves with every step too.
        for place in &mut route.place[slot..] {
            *place = taken.trailing_ones();
            taken |= 1 << *place;
        }
        route
    }
}

/// Ranks may launch two engines in opposite orders, and a grid that waits on every multiprocessor
/// keeps out the other engine's large kernels. It is enough that one of the two leaves room, so the
/// usual channel is spared the cost. Where ranks share a context, that one's grid keeps out every
/// rank's kernels, so there is nothing to gain.
fn waiting_blocks(key: &ChannelKey, gpus: &[Gpu]) -> u32 {
    if (key.channel, key.context) == (0, 0) || shares_contexts(gpus) {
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
