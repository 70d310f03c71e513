//! Queues the kernels and the gather that check a call on NCCL. `guard.cuh` explains them.

use std::mem::offset_of;

use mdtrt_kernels::{
    BLOCK_WARPS, GUARD_RECORD_BYTES, GUARD_RECORDS_AT, GuardParams, GuardState, Kernel, Output,
    Variant,
};

use super::communicator::Communicator;
use super::schedule::{MOST_PAIRED, Step, Transfer};
use crate::call::header::Packed;
use crate::gpu::cuda::{Grid, PrivateStream, fill};
use crate::gpu::launch::poison_word;
use crate::{Buffer, Call, Group, Operand, Result, Stream};

const RECORD_BYTES: usize = GUARD_RECORD_BYTES as usize;
/// NCCL may put its all-gather behind a small call, and then every hop of its ring counts. So up to this
/// size each member sends its record straight to the others. Beside a larger call that takes too many
/// of NCCL's channels.
const MOST_DIRECT_BYTES: usize = 64 << 10;
/// The GPU memory that a channel's guard takes.
pub(super) const STATE_BYTES: usize = GUARD_RECORDS_AT as usize + Group::MAX_RANKS * RECORD_BYTES;
const _: () = assert!(size_of::<GuardState>() <= GUARD_RECORDS_AT as usize);

/// One call, between its first kernel and its last.
pub(super) struct Guard<'a> {
    on: &'a Communicator,
    stream: Stream,
    params: GuardParams,
    is_gather_direct: bool,
    has_sent_record: bool,
}

impl<'a> Guard<'a> {
    pub fn new(on: &'a Communicator, call: &Call, stream: Stream) -> Self {
        let (header, hash) = Packed::new(call).with(call.id);
        let mut params = GuardParams {
            status: on.page.address(),
            state: on.guard_state,
            token: call.address(Operand::Token),
            header,
            hash,
            members: on.scheduler.members as u32,
            index: on.scheduler.index as u32,
            ..GuardParams::default()
        };
        // The token comes last, and is written in any case.
        let results = call.outputs().take(call.outputs().count() - usize::from(params.token != 0));
        for (output, (buffer, dtype)) in params.outputs.iter_mut().zip(results) {
            let (address, bytes) = (buffer.address().addr() as u64, buffer.len() as u64);
            *output = Output { address, bytes, poison: poison_word(dtype) };
        }
        let (members, collective) = (on.scheduler.members, call.desc.collective);
        let pieces =
            if collective.splits_input() || collective.joins_output() { members } else { 1 };
        let is_gather_direct = (3..=MOST_PAIRED).contains(&members)
            && pieces * call.piece_bytes() <= MOST_DIRECT_BYTES;
        Self { on, stream, params, is_gather_direct, has_sent_record: false }
    }

    pub fn params(&self) -> &GuardParams {
        &self.params
    }

    /// # Safety
    /// As for [`Communicator::queue`], and the call's outputs must stay valid until it has run.
    pub unsafe fn begin(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch(Variant::BeginGuard) }
    }

    /// Queues one of the call's steps. The first that communicates takes the gather along, in one
    /// NCCL group and so in one kernel.
    ///
    /// # Safety
    /// As for `begin`, which must come first.
    pub unsafe fn queue(&mut self, step: Step) -> Result<()> {
        let (on, stream) = (self.on, self.stream);
        // SAFETY: the caller's promise.
        let queue = |step| unsafe { on.queue(step, stream) };
        let ends_exchange = !step.is_local() && !step.continues_group();
        if self.has_sent_record || !ends_exchange {
            return queue(step);
        }
        self.has_sent_record = true;
        let mut queued = Ok(());
        if !matches!(step, Step::GroupEnd) {
            queue(Step::GroupStart)?;
            queued = queue(step);
        }
        // An open group would swallow the host program's next NCCL calls on this thread.
        queued.and_then(|()| self.gather(queue)).and(queue(Step::GroupEnd))
    }

    /// Queues the gather, unless a step has taken it along. It ends once all members have arrived.
    ///
    /// # Safety
    /// As for `queue`.
    pub unsafe fn gather_alone(&mut self) -> Result<()> {
        if self.has_sent_record {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.queue(Step::GroupStart).and_then(|()| self.queue(Step::GroupEnd)) }
    }

    /// # Safety
    /// As for `queue`.
    pub unsafe fn end(mut self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.gather_alone().and_then(|()| self.launch(Variant::EndGuard)) }
    }

    /// It also keeps any member from finishing a call that another has not begun. Only therefore
    /// does a departure during a long wait prove that the call cannot end.
    fn gather(&self, queue: impl Fn(Step) -> Result<()>) -> Result<()> {
        let (index, bytes) = (self.on.scheduler.index, RECORD_BYTES);
        let record_of =
            |member| self.params.state + u64::from(GUARD_RECORDS_AT) + (member * bytes) as u64;
        let from = record_of(index);
        if !self.is_gather_direct {
            return queue(Step::AllGather(Transfer { from, to: record_of(0), bytes }));
        }
        (0..self.on.scheduler.members).filter(|&peer| peer != index).try_for_each(|peer| {
            queue(Step::Send { from, bytes, peer })?;
            queue(Step::Receive { to: record_of(peer), bytes, peer })
        })
    }

    /// # Safety
    /// As for `begin`.
    unsafe fn launch(&self, variant: Variant) -> Result<()> {
        let grid = Grid { blocks: 1, height: 1, block_warps: BLOCK_WARPS, cluster_blocks: 1 };
        // SAFETY: the caller's promise, and the communicator owns the state and the page.
        unsafe { self.on.module.launch(Kernel::of(variant), &self.params, grid, self.stream) }
    }
}

/// Readies a new channel's state.
pub(super) fn reset(on: &Communicator) -> Result<()> {
    set_bytes(on, 0, STATE_BYTES, 0)
}

/// Keeps later replays from sending a record that the other members would accept.
pub(super) fn close(on: &Communicator) -> Result<()> {
    set_bytes(on, offset_of!(GuardState, has_failed), 1, 1)
}

fn set_bytes(on: &Communicator, offset: usize, count: usize, byte: u8) -> Result<()> {
    // SAFETY: the bytes lie within the state, and the work ends before this returns.
    let bytes = unsafe { Buffer::new((on.guard_state + offset as u64) as *const _, count) };
    on.module
        .context()
        .with_relaxed_capture(|| PrivateStream::new()?.complete(|it| fill(bytes, byte, it)))
}
