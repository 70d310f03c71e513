//! Queues the kernels and the gather that check a call on NCCL. `guard.cuh` explains them.

use std::mem::offset_of;

use mdtrt_kernels::{
    BLOCK_WARPS, GUARD_RECORD_BYTES, GUARD_RECORDS_AT, GuardParams, GuardState, Kernel, Output,
    Variant,
};

use super::communicator::Communicator;
use super::schedule::{Step, Transfer};
use crate::call::header::Packed;
use crate::gpu::cuda::{Grid, PrivateStream, fill};
use crate::gpu::launch::poison_word;
use crate::{Buffer, Call, Group, Operand, Result, Stream};

const RECORD_BYTES: usize = GUARD_RECORD_BYTES as usize;
/// The GPU memory that a channel's guard takes.
pub(super) const STATE_BYTES: usize = GUARD_RECORDS_AT as usize + Group::MAX_RANKS * RECORD_BYTES;
const _: () = assert!(size_of::<GuardState>() <= GUARD_RECORDS_AT as usize);

/// One call, between its first kernel and its last.
pub(super) struct Guard<'a> {
    on: &'a Communicator,
    stream: Stream,
    params: GuardParams,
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
        Self { on, stream, params, has_sent_record: false }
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
        let (on, stream, gather) = (self.on, self.stream, self.gather());
        // SAFETY: the caller's promise.
        let queue = |step| unsafe { on.queue(step, stream) };
        let ends_exchange = !step.is_local() && !step.continues_group();
        if self.has_sent_record || !ends_exchange {
            return queue(step);
        }
        self.has_sent_record = true;
        // An open group would swallow the host program's next NCCL calls on this thread.
        match step {
            Step::GroupEnd => queue(gather).and(queue(step)),
            _ => {
                queue(Step::GroupStart)?;
                queue(step).and_then(|()| queue(gather)).and(queue(Step::GroupEnd))
            }
        }
    }

    /// # Safety
    /// As for `queue`.
    pub unsafe fn end(self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if !self.has_sent_record {
                self.on.queue(self.gather(), self.stream)?;
            }
            self.launch(Variant::EndGuard)
        }
    }

    /// It also keeps any member from finishing a call that another has not begun. Only therefore
    /// does a departure during a long wait prove that the call cannot end.
    fn gather(&self) -> Step {
        let to = self.params.state + u64::from(GUARD_RECORDS_AT);
        let from = to + (self.on.scheduler.index * RECORD_BYTES) as u64;
        Step::AllGather(Transfer { from, to, bytes: RECORD_BYTES })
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
