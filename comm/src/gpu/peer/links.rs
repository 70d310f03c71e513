//! The buffers that members push into: their layout, sharing them, and trying each link.

use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mdtrt_kernels::{
    CopyParams, Counters, HEADER_WORDS, LABEL_BYTES, LINE_BYTES, MAILBOX_BYTES, Region, Route,
    SLOTS, TAG_WORDS,
};

use super::header;
use crate::gpu::cuda::{Device, HostPage, Mapping, Module, PrivateStream};
use crate::gpu::gemm::WORKSPACE_BYTES;
use crate::gpu::launch::{copy, poison_word};
use crate::gpu::plan::{Fabric, Plan, Planner};
use crate::gpu::{Gpu, agree, shares_contexts, shares_gpus};
use crate::rendezvous::Mesh;
use crate::{Call, ChannelKey, Error, Group, Result, Settings};

const WORD: usize = size_of::<u32>();
const MEMBERS: usize = SLOTS as usize;
/// Each word of a header travels beside a flag.
const COMPLAINT_BYTES: usize = 2 * HEADER_WORDS as usize * WORD;
const TRIAL_BYTES: usize = LINE_BYTES as usize;

// A member's buffer holds these, then each warp's tags, then the mailboxes.
const COUNTERS_AT: usize = 0;
const COMPLAINTS_AT: usize = LINE_BYTES as usize;
const TRIALS_AT: usize = COMPLAINTS_AT + MEMBERS * COMPLAINT_BYTES;
const TAGS_AT: usize = TRIALS_AT + MEMBERS * TRIAL_BYTES;

fn mailboxes_at(planner: &Planner) -> usize {
    (TAGS_AT + (planner.warps * TAG_WORDS) as usize * WORD).next_multiple_of(LINE_BYTES as usize)
}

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
    /// Every member's buffer, by index, mapped for this member's GPU.
    buffers: Vec<Mapping>,
    index: usize,
    /// [`Self::slots`] of the members in ascending order, by the logarithm of the depth.
    usual_slots: [OnceLock<Route>; SLOTS.ilog2() as usize],
}

impl Links {
    /// Shares buffers and sends real bytes over every link. All members get the same inner error,
    /// which says why they cannot use this transport. Runs within the module's context.
    pub fn try_out(
        mesh: &mut Mesh,
        key: &ChannelKey,
        module: &Arc<Module>,
        gpus: &[Gpu],
        settings: &Settings,
    ) -> Result<Result<Self>> {
        /// Unwraps this member's result if the step went well for all.
        macro_rules! all_succeed {
            ($step:expr, $told:expr) => {{
                let mine = $step;
                match agree(mesh, mine.as_ref().map($told).map_err(Error::clone))? {
                    Ok(told) => (mine?, told),
                    Err(reason) => return Ok(Err(reason)),
                }
            }};
        }
        if !mesh.is_local() {
            return Ok(Err(Error::environment("its ranks are on several machines")));
        } else if gpus.len() > MEMBERS {
            return Ok(Err(Error::environment(format!("it has more than {MEMBERS} ranks"))));
        }

        let (index, ranks) = (mesh.index(), mesh.members().to_vec());
        let device = module.context().device()?;
        let fabrics = mesh.all_gather(&slowest_fabric(device, gpus, index))?;
        let planner = Planner {
            members: gpus.len() as u32,
            // Half, so that two channels always fit.
            warps: (least_share(gpus, |gpu| gpu.resident_warps) / 2).max(1),
            has_clusters: gpus.iter().all(|gpu| gpu.has_clusters),
            fabric: fabrics.into_iter().max().unwrap_or(Fabric::Pcie),
            oneshot_bytes: settings.oneshot_bytes,
        };

        let ((own, descriptor), sizes) =
            all_succeed!(allocate(device, &planner, index), |(own, _)| own.bytes());
        let mut own = Some(own);
        let descriptors = mesh.share_descriptor(descriptor.as_fd())?;
        let map = |member: usize| match &descriptors[member] {
            None => Ok(own.take().expect("one descriptor is missing: our own")),
            Some(descriptor) => {
                Mapping::import(descriptor, sizes[member], device).map_err(|error| {
                    error.within(format_args!("its GPU cannot reach rank {}'s", ranks[member]))
                })
            }
        };
        let links = (0..gpus.len()).map(map).collect::<Result<_>>().and_then(|buffers| {
            let (status, timeout) = (HostPage::new(module.context())?, settings.timeout);
            let (shares_gpus, workspace) = (shares_gpus(gpus), OnceLock::new());
            let links = Self {
                module: module.clone(),
                planner,
                status,
                timeout,
                shares_gpus,
                waiting_blocks: waiting_blocks(key, gpus),
                workspace,
                buffers,
                index,
                usual_slots: Default::default(),
            };
            links.send_trials().map(|()| links)
        });
        let (links, _) = all_succeed!(links, |_| ());
        // This last round also keeps any kernel from waiting while a peer still sets up.
        Ok(agree(mesh, links.check_trials(&ranks))?.map(|_| links))
    }

    fn send_trials(&self) -> Result<()> {
        let trial = |buffer: &Mapping| Region {
            address: buffer.range(TRIALS_AT + self.index * TRIAL_BYTES, TRIAL_BYTES),
            ..Region::default()
        };
        PrivateStream::new()?.complete(|stream| {
            self.buffers.iter().try_for_each(|buffer| {
                #[cfg(test)]
                if tests::cut::is_cut(self, buffer) {
                    return Ok(());
                }
                let (input, output) = (trial(&self.buffers[self.index]), trial(buffer));
                let params = CopyParams { input, output, bytes: TRIAL_BYTES as u64 };
                // SAFETY: both ranges are mapped, and the kernel ends before this returns.
                unsafe { copy(&self.module, &params, 1, stream) }
            })
        })
    }

    fn check_trials(&self, ranks: &[u32]) -> Result<()> {
        let mut words = vec![0; ranks.len() * TRIAL_BYTES / WORD];
        PrivateStream::new()?.read(&self.buffers[self.index], TRIALS_AT, &mut words)?;
        for (sender, trial) in words.chunks(TRIAL_BYTES / WORD).enumerate() {
            if trial.iter().any(|&word| word != trial_word(sender)) {
                return Err(Error::environment(format!(
                    "test data from rank {}'s GPU did not arrive, although the driver offers peer \
                     access (an IOMMU or PCIe ACS often causes this)",
                    ranks[sender]
                )));
            }
        }
        Ok(())
    }

    /// The address of the workspace. Runs within [`Context::aside`].
    ///
    /// [`Context::aside`]: crate::gpu::cuda::Context::aside
    pub(super) fn workspace(&self) -> Result<u64> {
        if let Some(workspace) = self.workspace.get() {
            return Ok(workspace.address());
        }
        // Unlike plain memory, this is freed without waiting for other ranks' kernels.
        let (workspace, _) = Mapping::allocate(self.module.context().device()?, WORKSPACE_BYTES)?;
        Ok(self.workspace.get_or_init(|| workspace).address())
    }

    /// Sets [`Counters::health`], which fails every later kernel on these links.
    pub(super) fn close(&self, health: u32) -> Result<()> {
        let (own, at) = (&self.buffers[self.index], COUNTERS_AT + offset_of!(Counters, health));
        self.module.context().aside(|| PrivateStream::new()?.set(own, at, 1, health))
    }

    pub(super) fn route(&self, call: &Call, plan: &Plan) -> Route {
        let slots = || self.slots(call.group, plan.depth);
        let slots = match call.group.is_ascending() {
            true => self.usual_slots[plan.depth.ilog2() as usize].get_or_init(slots),
            false => &slots(),
        };
        let header = header::pack(call);
        Route {
            header,
            signature: header::signature(&header),
            labels_first: (plan.rounds > 1).into(),
            poison: poison_word(call.dtype),
            ..*slots
        }
    }

    /// The part of a route that depends only on the group's order and the depth.
    fn slots(&self, group: &Group, depth: u32) -> Route {
        let own = self.buffers[self.index].address();
        let mailboxes_at = mailboxes_at(&self.planner) as u64;
        let places = self.planner.max_depth();
        let mut route = Route {
            mailboxes: own + mailboxes_at,
            complaints: own + COMPLAINTS_AT as u64,
            tags: own + TAGS_AT as u64,
            counters: own + COUNTERS_AT as u64,
            status: self.status.address(),
            timeout_ns: self.timeout.as_nanos().try_into().unwrap_or(u64::MAX),
            members: self.planner.members,
            member_shift: places.ilog2(),
            depth,
            ..Route::default()
        };

        // Places follow member indices, not positions, so that members who disagree on the order
        // still find each other's labels.
        let (mut slot, mut taken) = (0, 0u32);
        for (position, member) in group.member_indices().enumerate() {
            let buffer = self.buffers[member].address();
            route.complaint_out[member] =
                buffer + (COMPLAINTS_AT + self.index * COMPLAINT_BYTES) as u64;
            route.first_slots |= 1 << slot;
            if member == self.index {
                route.position = position as u32;
            }
            for nth in 0..depth {
                let my_place = self.index as u32 * places + nth;
                route.line_out[slot] = buffer + mailboxes_at + u64::from(my_place * LINE_BYTES);
                route.label_out[slot] = buffer + mailboxes_at + u64::from(my_place * LABEL_BYTES);
                route.place[slot] = member as u32 * places + nth;
                route.remote_slots |= u32::from(member != self.index) << slot;
                taken |= 1 << route.place[slot];
                slot += 1;
            }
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
fn least_share(gpus: &[Gpu], has: fn(&Gpu) -> u32) -> u32 {
    let share =
        |gpu: &Gpu| has(gpu) / gpus.iter().filter(|other| other.uuid == gpu.uuid).count() as u32;
    gpus.iter().map(share).min().unwrap_or(0)
}

fn slowest_fabric(device: Device, gpus: &[Gpu], index: usize) -> Fabric {
    let is_fast = |gpu: &Gpu| {
        gpu.uuid == gpus[index].uuid
            || Device::find(gpu.uuid).is_some_and(|other| device.has_nvlink_to(other))
    };
    if gpus.iter().all(is_fast) { Fabric::NvLink } else { Fabric::Pcie }
}

/// A zeroed buffer, but for this member's trial data.
fn allocate(device: Device, planner: &Planner, index: usize) -> Result<(Mapping, OwnedFd)> {
    let bytes = mailboxes_at(planner) + (planner.warps * MAILBOX_BYTES) as usize;
    let (own, descriptor) = Mapping::allocate(device, bytes)?;
    let stream = PrivateStream::new()?;
    stream.set(&own, 0, bytes / WORD, 0)?;
    stream.set(&own, TRIALS_AT + index * TRIAL_BYTES, TRIAL_BYTES / WORD, trial_word(index))?;
    Ok((own, descriptor))
}

fn trial_word(sender: usize) -> u32 {
    0x5a3c_96f0 + sender as u32
}

#[cfg(test)]
mod tests;
