//! Times small calls on the `nccl` transport beside the same calls made straight to NCCL, so the
//! difference is what the guard costs. Ranks are threads, which take the GPUs in turn.

#[allow(dead_code)]
mod common;

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;

use common::cuda::{self, Graph};
use common::{Rank, download, each_rank, median, tensor, upload};
use half::bf16;
use libloading::Library;
use mdtrt_comm::{Settings, TransportChoice, diagnostics};

const PIECE_BYTES: [usize; 5] = [1 << 10, 4 << 10, 16 << 10, 64 << 10, 1 << 20];
const CALLS: usize = 50;
const CAPTURES: usize = 3;
/// `ncclBfloat16` and `ncclSum`.
const BF16: c_int = 9;
const SUM: c_int = 0;

type Handle = *mut c_void;

/// An `ncclUniqueId`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Id([u64; 16]);

/// Calls a function of NCCL that must succeed. Each argument is followed by its C type.
macro_rules! nccl {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        let name = stringify!($name).as_bytes();
        let function = $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(name).unwrap();
        assert_eq!(function($($argument),*), 0, "{} failed", stringify!($name));
    }};
}

fn main() {
    let settings = Settings { transport: TransportChoice::Nccl, ..Settings::from_env().unwrap() };
    let found = diagnostics::nccl(&settings).unwrap();
    // SAFETY: NCCL may be loaded at any time.
    let library = &unsafe { Library::new(&found.file) }.unwrap();
    println!("NCCL {}\n", found.version);
    println!("| Ranks | Operation | Piece (KiB) | NCCL alone (µs) | Guarded (µs) | Added (µs) |");
    println!("|---|---|---|---|---|---|");
    for ranks in [2, 4, 8] {
        let id = Mutex::default();
        each_rank(ranks, settings.clone(), |rank| run(rank, library, &id));
    }
}

fn run(rank: &Rank, library: &Library, id: &Mutex<Id>) {
    let (ranks, stream, mut comm) = (rank.ranks, rank.streams[0], null_mut());
    // SAFETY: the types are those of nccl.h, and NCCL writes one value per call.
    unsafe {
        if rank.number == 0 {
            nccl!(library, ncclGetUniqueId(&mut *id.lock().unwrap() => *mut Id));
        }
        rank.step.wait();
        let id = *id.lock().unwrap();
        nccl!(library, ncclCommInitRank(
            &mut comm => *mut Handle, ranks as c_int => c_int, id => Id, rank.number as c_int => c_int
        ));
    }
    let most = PIECE_BYTES[PIECE_BYTES.len() - 1] / 2 * ranks;
    let values = Vec::from_iter((0..most).map(|at| bf16::from_f32((at % 7 + rank.number) as f32)));
    let [x, theirs, ours] = [(); 3].map(|()| upload(&values));

    for operation in ["AllReduce", "AllGather"] {
        let is_sum = operation == "AllReduce";
        let mut plugin = rank.plugin(if is_sum { "AllReduce reduce_op=sum" } else { operation });
        for count in PIECE_BYTES.map(|bytes| bytes / 2) {
            let length = if is_sum { count } else { count * ranks };
            let (input, outputs) =
                (tensor(&x, &[count]), [&theirs, &ours].map(|it| tensor(it, &[length])));
            // SAFETY: as above, and the buffers outlive the graphs.
            let alone = || unsafe {
                let (from, to, queue) = (x.0, theirs.0, stream.raw());
                match is_sum {
                    true => nccl!(library, ncclAllReduce(
                        from => u64, to => u64, count => usize, BF16 => c_int, SUM => c_int,
                        comm => Handle, queue => Handle
                    )),
                    false => nccl!(library, ncclAllGather(
                        from => u64, to => u64, count => usize, BF16 => c_int, comm => Handle,
                        queue => Handle
                    )),
                }
            };
            let mut guarded = || plugin.enqueue(&[input], &outputs[1..], stream).unwrap();
            let mut times = [const { Vec::new() }; 2];
            for _ in 0..CAPTURES {
                rank.step.wait();
                let graphs = [
                    Graph::capture(stream, || (0..CALLS).for_each(|_| alone())),
                    Graph::capture(stream, || (0..CALLS).for_each(|_| guarded())),
                ];
                rank.race(&graphs, &mut times);
            }
            rank.world.check().unwrap();
            assert!(download(&outputs[0]) == download(&outputs[1]), "the two sides differ");
            let [alone, guarded] = times.map(|times| median(times) * 1e3 / CALLS as f32);
            if rank.number == 0 {
                let (kib, added) = (count >> 9, guarded - alone);
                println!(
                    "| {ranks} | {operation} | {kib} | {alone:.1} | {guarded:.1} | {added:.1} |"
                );
            }
        }
    }
    cuda::synchronise(stream);
    rank.step.wait();
}
