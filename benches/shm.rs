//! Times collectives on `shm` beside the copy engines, which move the same way over the same link.
//!
//! The link's speed changes with what else the host is doing, so the two take turns in every cell.

mod common;

use std::ffi::CStr;
use std::ptr::null_mut;
use std::time::Instant;

use common::cuda::{self, Allocation, Graph, driver};
use common::{Rank, download, each_rank, median, tensor, upload};
use cudarc::driver::sys;
use half::bf16;
use mdtrt_comm::{Settings, TransportChoice};

/// The larger of a rank's input and output.
const SIZES: [usize; 6] = [16 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, LARGEST];
const LARGEST: usize = 64 << 20;
const TURNS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(clippy::enum_variant_names, reason = "these are the plugins' names")]
enum Operation {
    AllReduce,
    AllGather,
    AllToAll,
}

fn main() {
    println!("Speeds are in GB/s. Those of the copy engines and of a plain kernel are each way.\n");
    let speeds = "Written | Read | Copy engines | Plain kernel | Read / copy engines";
    println!("| Ranks | Operation | KiB | µs | {speeds} |\n|{}", "---|".repeat(9));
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
            let (mut times, mut speeds) = ([Vec::new()], Vec::new());
            for _ in 0..TURNS {
                rank.race(&graph, &mut times);
                copier.iter().for_each(|it| speeds.extend([(); 3].map(|()| it.speeds(rank))));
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
                let [engines, kernel] =
                    [0, 1].map(|way| median(speeds.iter().map(|it| it[way]).collect()));
                println!(
                    "| {ranks} | {operation:?} | {} | {micros:.2} | {written:.1} | {read:.1} | \
                     {engines:.1} | {kernel:.1} | {:.2} |",
                    size >> 10,
                    read / engines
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

/// Uses the link in both directions at once, with nothing to wait for.
struct Copier {
    gpu: Allocation,
    host: *mut u8,
    kernel: sys::CUfunction,
}

/// Copies from host memory to host memory, on 128 blocks of 128 threads.
const PLAIN_KERNEL: &CStr = c"
.version 7.0
.target sm_80
.address_size 64
.entry copy(.param .u64 start, .param .u64 bytes) {
    .reg .u32 block, thread; .reg .u64 from, to, length, end, a, b; .reg .pred more;
    ld.param.u64 from, [start]; ld.param.u64 length, [bytes]; add.u64 end, from, length;
    mov.u32 block, %ctaid.x; mov.u32 thread, %tid.x; mad.lo.u32 thread, block, 128, thread;
    mad.wide.u32 from, thread, 16, from;
next:
    ld.relaxed.sys.global.v2.u64 {a, b}, [from]; add.u64 to, from, length;
    st.relaxed.sys.global.v2.u64 [to], {a, b};
    add.u64 from, from, 262144; setp.lt.u64 more, from, end; @more bra next;
    ret;
}";

impl Copier {
    const BYTES: usize = 128 << 20;

    fn new() -> Self {
        let (mut host, mut module, mut kernel) = (null_mut(), null_mut(), null_mut());
        // SAFETY: the driver reads two strings, and writes one value per call.
        unsafe {
            driver!(cuMemAllocHost_v2(&mut host, 2 * Self::BYTES));
            driver!(cuModuleLoadData(&mut module, PLAIN_KERNEL.as_ptr().cast()));
            driver!(cuModuleGetFunction(&mut kernel, module, c"copy".as_ptr()));
        }
        Self { gpu: Allocation::new(2 * Self::BYTES), host: host.cast(), kernel }
    }

    /// GB/s each way, by the copy engines and by the plain kernel.
    fn speeds(&self, rank: &Rank) -> [f32; 2] {
        let ([up, down], bytes) = (rank.streams.map(|it| it.raw().cast()), Self::BYTES);
        let speed = |queue: &dyn Fn()| {
            let start = Instant::now();
            queue();
            rank.streams.into_iter().for_each(cuda::synchronise);
            bytes as f32 / start.elapsed().as_secs_f32() / 1e9
        };
        // SAFETY: each copy has its own half of both allocations, and ends before this returns.
        let engines = speed(&|| unsafe {
            driver!(cuMemcpyHtoDAsync_v2(self.gpu.0, self.host.cast(), bytes, up));
            let (host, gpu) = (self.host.add(bytes).cast(), self.gpu.0 + bytes as u64);
            driver!(cuMemcpyDtoHAsync_v2(host, gpu, bytes, down));
        });
        // SAFETY: the kernel copies the first half to the second, and ends before this returns.
        let kernel = speed(&|| unsafe {
            let mut arguments = [&raw const self.host as *mut _, &raw const bytes as *mut _];
            let (arguments, none) = (arguments.as_mut_ptr(), null_mut());
            driver!(cuLaunchKernel(self.kernel, 128, 1, 1, 128, 1, 1, 0, up, arguments, none));
        });
        [engines, kernel]
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and no copy is under way.
        unsafe { driver!(cuMemFreeHost(self.host.cast())) };
    }
}
