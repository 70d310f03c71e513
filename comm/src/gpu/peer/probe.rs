//! Real calls on new buffers, which show whether data arrives, and how fast.
//!
//! Each member prepares, waits for the others, and only then launches: one that allocated while
//! another's kernel waited could be held up by it.

use std::mem::offset_of;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use mdtrt_kernels::{CopyParams, Counters, LINE_BYTES, Status};

use super::mappings::{COUNTERS_AT, WORD};
use super::{Launches, PeerBuffers};
use crate::gpu::all_succeed;
use crate::gpu::cuda::{Mapping, PrivateStream};
use crate::gpu::local::{contiguous, copy};
use crate::rendezvous::Mesh;
use crate::{
    Buffer, Call, CallDesc, CallLayout, Collective, DataType, Error, Group, Result, Shape,
};

/// Members start together, so this need only allow for a busy GPU.
const DEADLINE: Duration = Duration::from_secs(2);
/// A size at which latency counts, and one at which bandwidth does.
pub(super) const TIMED_BYTES: [usize; 2] = [16 << 10, 1 << 20];

/// The time of a call of each of [`TIMED_BYTES`], on the slowest member.
pub(super) type Times = [Duration; TIMED_BYTES.len()];

/// Checks an all-reduce on the whole grid, and then times small ones if `is_timed`. All members
/// get the same inner result. Runs within the module's context.
pub(super) fn run(
    mesh: &mut Mesh,
    buffers: &mut PeerBuffers,
    is_timed: bool,
) -> Result<Result<Times>> {
    let timeout = std::mem::replace(&mut buffers.timeout, DEADLINE);
    let (probe, _) = all_succeed!(mesh, Probe::new(buffers, mesh), |_| ());
    all_succeed!(mesh, probe.check(), |_| ());
    let times = if is_timed { probe.time() } else { Ok(Times::default()) };
    let (_, times) = all_succeed!(mesh, times.and_then(|it| probe.end().map(|()| it)), |it| *it);
    buffers.timeout = timeout;
    Ok(Ok(std::array::from_fn(|size| times.iter().map(|it| it[size]).max().unwrap_or_default())))
}

struct Probe<'a> {
    buffers: &'a PeerBuffers,
    group: Group,
    stream: PrivateStream,
    /// Summed in place.
    tensor: Mapping,
    /// A step's worth for every warp.
    whole_grid_bytes: usize,
}

impl<'a> Probe<'a> {
    fn new(buffers: &'a PeerBuffers, mesh: &Mesh) -> Result<Self> {
        let planner = &buffers.planner;
        let lines = planner.warps * planner.members * planner.max_lines_per_rank();
        let whole_grid_bytes = (lines * LINE_BYTES) as usize;
        let bytes = TIMED_BYTES.into_iter().fold(whole_grid_bytes, usize::max);
        let tensor = Mapping::private(buffers.module.context().device()?, bytes)?;
        let (stream, factor) = (PrivateStream::new()?, 2 * mesh.index() as u32 + 1);
        stream.write(&tensor, &Vec::from_iter(pattern(factor).take(bytes / WORD)))?;
        // The deadline must not start while the caller's work keeps this stream's kernels back.
        let region = contiguous(tensor.address());
        let in_place = CopyParams { input: region, output: region, bytes: LINE_BYTES.into() };
        // SAFETY: the line is mapped, and the kernel ends before this returns.
        stream.complete(|stream| unsafe { copy(&buffers.module, &in_place, 1, stream) })?;
        let group = Group::new(mesh.members().to_vec())?;
        Ok(Self { buffers, group, stream, tensor, whole_grid_bytes })
    }

    fn check(&self) -> Result<()> {
        self.sum(self.whole_grid_bytes, 1)?;
        let mut words = vec![0; self.whole_grid_bytes / WORD];
        self.stream.read(&self.tensor, 0, &mut words)?;
        // The first N odd numbers add up to N squared.
        let expected = pattern(self.buffers.planner.members.pow(2));
        match words.into_iter().zip(expected).all(|(word, expected)| word == expected) {
            true => Ok(()),
            false => Err(Error::environment("a sum of test data was wrong")),
        }
    }

    fn time(&self) -> Result<Times> {
        const CALLS: u32 = 8;
        let mut times = Times::default();
        for (bytes, time) in TIMED_BYTES.into_iter().zip(&mut times) {
            *time = Duration::MAX;
            // The first run brings the members into step, and others' work may disturb any.
            for _ in 0..3 {
                let start = Instant::now();
                self.sum(bytes, CALLS)?;
                *time = (start.elapsed() / CALLS).min(*time);
            }
        }
        Ok(times)
    }

    /// The user's first call is number 1.
    fn end(self) -> Result<()> {
        let at = COUNTERS_AT + offset_of!(Counters, calls);
        self.stream.set(&self.buffers.mappings.own, at, size_of::<u64>() / WORD, 0)
    }

    fn sum(&self, bytes: usize, calls: u32) -> Result<()> {
        // SAFETY: the range is mapped until the calls have ended.
        let tensor = unsafe { Buffer::new(self.tensor.range(0, bytes) as *const _, bytes) };
        let shape = Shape::new(&[(bytes / WORD) as i64])?;
        let desc = CallDesc::plain(Collective::SUM, DataType::Int32, shape);
        let layout = &CallLayout::new(&desc, &self.group)?;
        let call = &Call::in_place(layout, tensor);
        let mut launches = Launches::waiting_with(self.buffers, layout, u32::MAX)?;
        // SAFETY: the kernels work in place, and end before this returns.
        let queue = |stream| unsafe { launches.queue(self.buffers, call, stream) };
        self.stream
            .complete(|stream| std::iter::repeat_n(stream, calls as usize).try_for_each(queue))?;

        let status = self.buffers.status.words();
        let word = |at: usize| status.at(at).load(Ordering::Acquire) as usize;
        if word(offset_of!(Status, fault)) == 0 {
            return Ok(());
        }
        let rank = self.group.members()[word(offset_of!(Status, member)) % self.group.size()];
        Err(Error::environment(format!("test data from rank {rank}'s GPU did not arrive")))
    }
}

/// Words that differ from each other in most bits.
fn pattern(factor: u32) -> impl Iterator<Item = u32> {
    (1..=u32::MAX).map(move |index| index.wrapping_mul(0x9e37_79b9).wrapping_mul(factor))
}
