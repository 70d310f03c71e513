//! Cuts a GEMM of many rows into chunks, and sums each while the next is multiplied.
//!
//! The sums stay on the caller's stream, in order, as any other calls. The GEMMs run ahead on a
//! second stream. Members cut alike, but each decides alone whether its GEMMs run ahead.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use crate::gpu::cuda::{CudaContext, SideStream};
use crate::gpu::{Gpu, shares_contexts, shares_gpus};
use crate::{Call, Result, Stream};

/// Each chunk reads all of w again, so with fewer rows a GEMM waits for memory.
const LEAST_CHUNK_ROWS: usize = 256;
/// Whole tiles of cuBLASLt's. It also keeps every chunk as aligned as the first.
const ROW_MULTIPLE: usize = 128;
/// The warps of our kernels that a multiprocessor holds.
const RESIDENT_WARPS: u32 = 16;

/// What carries the sums.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::gpu) enum Interconnect {
    NvLink,
    Pcie,
    Host,
    NcclOnOneMachine,
    NcclOverNetwork,
}

/// What a link's sums need, and when it pays to overlap them.
#[derive(Clone, Copy)]
struct Budget {
    /// The multiprocessors that are left to the sums of all ranks on a GPU.
    reserved: u32,
    /// With less in a chunk, a sum's fixed cost shows.
    least_bytes: usize,
    most_chunks: usize,
    /// Beyond this K, the GEMM would lose more by leaving room than the whole sum takes.
    most_depth: i64,
}

impl Interconnect {
    /// That of `NvLink` is a model, which docs/performance.md derives. The others are from one GPU.
    fn budget(self) -> Budget {
        let slow =
            Budget { reserved: 16, least_bytes: 2 << 20, most_chunks: 8, most_depth: i64::MAX };
        let fast = Budget { least_bytes: 8 << 20, most_chunks: 4, most_depth: 6144, ..slow };
        match self {
            Self::Host => Budget { most_chunks: 16, ..slow },
            Self::Pcie | Self::NcclOverNetwork => slow,
            Self::NcclOnOneMachine => fast,
            Self::NvLink => Budget { reserved: 32, ..fast },
        }
    }
}

/// How one member of a channel overlaps.
pub(in crate::gpu) struct Overlap {
    budget: Budget,
    /// The most ranks whose kernels run at once on one GPU.
    sharers: u32,
    /// The multiprocessors of a GEMM that runs beside a sum.
    room: u32,
    /// The same on all members.
    is_on: bool,
    side: OnceLock<Mutex<SideStream>>,
}

impl Overlap {
    /// For the member at `index`.
    pub fn new(link: Interconnect, gpus: &[Gpu], index: usize) -> Self {
        let sharers_of = |gpu: &Gpu| {
            gpus.iter().filter(|it| (it.uuid, it.context) == (gpu.uuid, gpu.context)).count() as u32
        };
        let (budget, sharers) = (link.budget(), gpus.iter().map(sharers_of).max().unwrap_or(1));
        let has_gain = match link {
            // Within a GPU, a sum and a GEMM need the same memory and multiprocessors.
            Interconnect::NvLink | Interconnect::Pcie => !shares_gpus(gpus),
            // Processes take turns with a GPU.
            Interconnect::Host => !shares_gpus(gpus) || shares_contexts(gpus),
            Interconnect::NcclOnOneMachine | Interconnect::NcclOverNetwork => true,
        };
        let has_room = gpus.iter().all(|gpu| gpu.multiprocessors >= 2 * budget.reserved);
        // With more ranks in one context, their sums fill the one link, and little is left to hide.
        let is_on = gpus.len() > 1 && sharers <= 2 && has_gain && has_room;
        // Sharers divide the rest, or one's GEMM would take what another's leaves to the sums. An even
        // number suits clusters.
        let rest = gpus[index].multiprocessors.saturating_sub(budget.reserved);
        let room = (rest / sharers_of(&gpus[index])) & !1;
        Self { budget, sharers, room, is_on, side: OnceLock::new() }
    }

    /// Makes the second stream, at the channel's first GEMM.
    pub fn open(&self, context: CudaContext) -> Result<()> {
        if self.is_on && self.side.get().is_none() {
            let _ = self.side.set(SideStream::new(context)?.into());
        }
        Ok(())
    }

    /// The most warps of a sum that runs beside a GEMM.
    pub fn warps(&self) -> u32 {
        self.budget.reserved * RESIDENT_WARPS / self.sharers
    }

    /// The rows of each chunk but the last.
    fn chunk_rows(&self, call: &Call) -> usize {
        let least = LEAST_CHUNK_ROWS.max(self.budget.least_bytes / call.run_bytes());
        match (call.outer / least).min(self.budget.most_chunks) {
            chunks @ 2.. if self.is_on => {
                call.outer.div_ceil(chunks).next_multiple_of(ROW_MULTIPLE)
            }
            _ => call.outer,
        }
    }

    /// Whether `call` has more than one chunk.
    pub fn cuts(&self, call: &Call) -> bool {
        self.chunk_rows(call) < call.outer
    }

    /// Queues the three steps of `call`, which has an x and is not empty. In the end `stream` follows
    /// all the work, also after an error.
    ///
    /// `multiply` is told the multiprocessors to plan for, or 0, and its stream. `sum` queues one chunk on
    /// `stream`, and is told which rows those are. `finish` is this member's own work after the sum.
    pub fn queue(
        &self,
        call: &Call,
        stream: Stream,
        multiply: impl Fn(&Call, u32, Stream) -> Result<()>,
        mut sum: impl FnMut(&Call, Range<usize>) -> Result<()>,
        finish: impl Fn(&Call, Stream) -> Result<()>,
    ) -> Result<()> {
        let step = self.chunk_rows(call);
        let mut chunks = (0..call.outer).step_by(step).map(|it| it..call.outer.min(it + step));
        let mut sum = |rows: Range<usize>| call.with_rows(rows.clone(), |it| sum(&it, rows));
        let finish = |rows, stream| call.with_rows(rows, |it| finish(&it, stream));

        // Waiting for another thread here would hide that two calls run at once.
        let mut side = self.side.get().and_then(|it| it.try_lock().ok());
        let pays = self.cuts(call) && call.desc.local.k <= self.budget.most_depth;
        let Some(side) = side.as_mut().filter(|it| pays && it.is_free_for(stream)) else {
            multiply(call, 0, stream)?;
            return chunks.try_for_each(sum).and_then(|()| finish(0..call.outer, stream));
        };
        side.fork(stream)?;
        let queued = chunks.try_for_each(|rows| {
            let room = if rows.start == 0 { 0 } else { self.room };
            call.with_rows(rows.clone(), |it| multiply(&it, room, side.stream()))?;
            side.join(stream)?;
            if rows.end < call.outer {
                return sum(rows);
            }
            // Only now is there room for the rest, beside the last sum.
            side.fork(stream)?;
            sum(rows.clone())?;
            finish(0..rows.start, side.stream()).and_then(|()| finish(rows, stream))
        });
        queued.and(side.join(stream))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::cuda::Uuid;

    #[test]
    fn the_gemms_on_each_gpu_leave_the_sums_their_multiprocessors() {
        let gpus = [0, 0, 1].map(|number| Gpu {
            uuid: Uuid([number; 16]),
            context: (1, number.into()),
            multiprocessors: 132,
            resident_warps: 132 * RESIDENT_WARPS,
            has_clusters: true,
        });
        let members = [0, 1, 2].map(|index| Overlap::new(Interconnect::Host, &gpus, index));
        assert_eq!(members.each_ref().map(|it| it.room), [58, 58, 116]);
        // Members must plan their sums alike.
        assert_eq!(members.each_ref().map(Overlap::warps), [128; 3]);
    }
}
