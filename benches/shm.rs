//! Times collectives on `shm` beside the copy engines, which move the same way over the same link.
//!
//! The link's speed changes with what else the host is doing, so the two take turns in every cell.

mod common;

use std::ptr::null_mut;
use std::time::Instant;

use common::cuda::{self, Allocation, Graph, driver};
use common::{Rank, download, each_rank, median, tensor, upload};
use half::bf16;
use mdtrt_comm::{Settings, TransportChoice};

/// The larger of a rank's input and output.
const SIZES: [usize; 6] = [16 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, LARGEST];
const LARGEST: usize = 64 << 20;
const TURNS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operation {
    AllReduce,
    AllGather,
    AllToAll,
}

fn main() {
    println!(
        "| Ranks | Operation | KiB | µs | Written (GB/s) | Read (GB/s) | Copy engines (GB/s) | Read / copy engines |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for ranks in [2, 4] {
        let transport = TransportChoice::Shm;
        each_rank(ranks, Settings { transport, ..Settings::from_env().unwrap() }, run);
    }
}

fn run(rank: &Rank) {
    let (ranks, stream) = (rank.ranks, rank.streams[0]);
    let x = upload(&Vec::from_iter((0..LARGEST / 2).map(|at| bits(value(rank.number, at)))));
    let y = Allocation::new(LARGEST);
    let copier = (rank.number == 0).then(Copier::new);
    for operation in [Operation::AllReduce, Operation::AllGather, Operation::AllToAll] {
        let mut plugin = rank.plugin(&operation.description());
        for size in SIZES {
            let (whole, calls) = (size / 2, (LARGEST / size).min(100));
            let input = if operation == Operation::AllGather { whole / ranks } else { whole };
            let (input, output) = ([tensor(&x, &[input])], [tensor(&y, &[whole])]);
            // SAFETY: the output holds these bytes.
            unsafe { driver!(cuMemsetD8Async(y.0, 0xff, size, stream.raw().cast())) };
            let mut queue = || plugin.enqueue(&input, &output, stream).unwrap();
            let graph = [Graph::capture(stream, || (0..calls).for_each(|_| queue()))];
            let (mut times, mut rates) = ([Vec::new()], Vec::new());
            for _ in 0..TURNS {
                rank.race(&graph, &mut times);
                copier.iter().for_each(|it| rates.extend([(); 3].map(|()| it.rate(rank))));
            }
            rank.world.check().unwrap();
            let expected = (0..whole).map(|at| bits(operation.expected(rank, whole, at)));
            assert!(download(&output[0]).into_iter().eq(expected), "{operation:?} of {size} bytes");
            rank.step.wait();
            if rank.number == 0 {
                let [micros] = times.map(|times| median(times) * 1e3 / calls as f32);
                let sharers = ranks.div_ceil(cuda::gpu_count());
                let speed = |bytes: usize| (sharers * bytes) as f32 / micros / 1e3;
                let [written, read] = operation.traffic(ranks, size).map(speed);
                let copies = median(rates);
                println!(
                    "| {ranks} | {operation:?} | {} | {micros:.2} | {written:.1} | {read:.1} | \
                     {copies:.1} | {:.2} |",
                    size >> 10,
                    read / copies
                );
            }
        }
    }
}

impl Operation {
    fn description(self) -> String {
        format!("{self:?}{}", if self == Self::AllReduce { " reduce_op=sum" } else { "" })
    }

    /// The least data that a rank must write to host memory, and read from it. Labels, polls and
    /// one-shot's greater reads are not counted.
    fn traffic(self, ranks: usize, size: usize) -> [usize; 2] {
        let others = size / ranks * (ranks - 1);
        match self {
            Self::AllReduce => [size, 2 * others],
            Self::AllGather => [size / ranks, others],
            Self::AllToAll => [others, others],
        }
    }

    /// Element `at` of an output of `whole` elements.
    fn expected(self, rank: &Rank, whole: usize, at: usize) -> u32 {
        let piece = whole / rank.ranks;
        match self {
            Self::AllReduce => (0..rank.ranks).map(|sender| value(sender, at)).sum(),
            Self::AllGather => value(at / piece, at % piece),
            Self::AllToAll => value(at / piece, rank.number * piece + at % piece),
        }
    }
}

/// Small enough that sums are exact in bf16.
fn value(rank: usize, at: usize) -> u32 {
    ((at * cuda::MAX_RANKS + rank) as u32).wrapping_mul(0x9e37_79b9) >> 27
}

fn bits(value: u32) -> u16 {
    bf16::from_f32(value as f32).to_bits()
}

/// Copies between the GPU and pinned host memory.
struct Copier {
    gpu: Allocation,
    host: *mut u8,
}

impl Copier {
    const BYTES: usize = 128 << 20;

    fn new() -> Self {
        let mut host = null_mut();
        // SAFETY: the driver writes one address.
        unsafe { driver!(cuMemAllocHost_v2(&mut host, 2 * Self::BYTES)) };
        Self { gpu: Allocation::new(2 * Self::BYTES), host: host.cast() }
    }

    /// GB/s each way, in both directions at once.
    fn rate(&self, rank: &Rank) -> f32 {
        let ([up, down], bytes) = (rank.streams.map(|it| it.raw().cast()), Self::BYTES);
        let start = Instant::now();
        // SAFETY: each copy has its own half of both allocations, and ends before this returns.
        unsafe {
            driver!(cuMemcpyHtoDAsync_v2(self.gpu.0, self.host.cast(), bytes, up));
            let (host, gpu) = (self.host.add(bytes).cast(), self.gpu.0 + bytes as u64);
            driver!(cuMemcpyDtoHAsync_v2(host, gpu, bytes, down));
        }
        rank.streams.into_iter().for_each(cuda::synchronise);
        bytes as f32 / start.elapsed().as_secs_f32() / 1e9
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and no copy is under way.
        unsafe { driver!(cuMemFreeHost(self.host.cast())) };
    }
}
