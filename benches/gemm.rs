//! Times `GemmAllReduceRmsNorm` against cuBLASLt followed by `AllReduceRmsNorm`, at Llama-70B's
//! shapes in bf16. Ranks are threads, which take the GPUs in turn.
//!
//! The lone product is `GemmAllReduce` in a group of one, which on `peer` queues cuBLASLt's kernels
//! and nothing else. So both sides have the same heuristic and workspace. The unfused side is timed
//! twice, to show how far equal work can differ.

#[allow(dead_code)]
#[path = "../plugins/tests/transports/cuda.rs"]
mod cuda;
#[allow(dead_code)]
#[path = "../plugins/tests/plugins/support.rs"]
mod support;

use std::hash::{BuildHasher, RandomState};
use std::ptr::null_mut;
use std::sync::Barrier;
use std::time::Duration;

use cuda::{Allocation, Graph, driver};
use mdtrt_comm::{Buffer, DataType, RankSource, Settings, Stream, World, WorldConfig};
use mdtrt_plugins::{Tensor, TensorDesc};

const HIDDEN: usize = 8192;
const DEPTHS: [usize; 2] = [8192, 28672];
const ROWS: [usize; 7] = [1, 8, 32, 128, 512, 2048, 4096];
const MOST_ROWS: usize = ROWS[ROWS.len() - 1];
/// Apart, fused, and apart again.
const SIDES: usize = 3;
/// A graph can be a little slow for as long as it lives, so each side is captured several times.
const CAPTURES: usize = 9;
const ROUNDS: usize = 9;

fn main() {
    if cuda::gpu_count() == 0 {
        return println!("skipped: there is no GPU");
    }
    // The other ranks would wait for ever.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::exit(1)
    }));
    println!("| Ranks | K | M | Apart (µs) | Fused (µs) | Fused / apart | Apart again / apart |");
    println!("|---|---|---|---|---|---|---|");
    for ranks in [2, 4, 8] {
        let config = WorldConfig { ranks: RankSource::Engine, ..WorldConfig::default() };
        let settings =
            Settings { timeout: Duration::from_secs(5), ..Settings::from_env().unwrap() };
        let (world, step) =
            (&World::with_settings(config, settings).unwrap(), &Barrier::new(ranks));
        std::thread::scope(|scope| {
            (0..ranks).for_each(|rank| _ = scope.spawn(move || run(world, rank, ranks, step)));
        });
    }
}

/// While a kernel waits for a rank, no thread may load or free, so all keep in `step`.
fn run(world: &World, rank: usize, ranks: usize, step: &Barrier) {
    World::set_current(Some(world.clone()));
    let [stream, _] = cuda::enter(rank as u32);
    let plugin = |text: &str| support::plugin(&format!("{text} world_size={ranks} rank={rank}"));
    let mut fused = plugin("GemmAllReduceRmsNorm epsilon=1e-5").attach();
    let mut norm = plugin("AllReduceRmsNorm epsilon=1e-5").attach();
    let mut lone = plugin(&format!("GemmAllReduce group={rank}")).attach();
    let deepest = DEPTHS[1] / ranks;
    let [a, w, weight] = [MOST_ROWS * deepest, HIDDEN * deepest, HIDDEN].map(random);
    let activations = [MOST_ROWS * HIDDEN; 5].map(random);

    for (depth, rows) in DEPTHS.into_iter().flat_map(|it| ROWS.map(|rows| (it / ranks, rows))) {
        let (a, w) = (tensor(&a, &[rows, depth]), tensor(&w, &[HIDDEN, depth]));
        let weight = tensor(&weight, &[HIDDEN]);
        let [x, residual, y, fused_y, sum] =
            activations.each_ref().map(|it| tensor(it, &[rows, HIDDEN]));
        let none = tensor(&activations[0], &[0, HIDDEN]);
        let calls = (4096 / rows).clamp(2, 20);
        let mut apart = || {
            lone.enqueue(&[a, w], &[x], stream)?;
            // As the fused plugin does, so that waiting ranks leave room for the others' products.
            if ranks > cuda::gpu_count() {
                norm.enqueue(&[none, none, weight], &[none, none], stream)?;
            }
            norm.enqueue(&[x, residual, weight], &[y, sum], stream)
        };
        let mut together = || fused.enqueue(&[a, w, residual, weight], &[fused_y, sum], stream);
        let mut times = [const { Vec::new() }; SIDES];
        for _ in 0..CAPTURES {
            let graphs = std::array::from_fn(|side| {
                let mut queue = || if side == 1 { together() } else { apart() };
                Graph::capture(stream, || (0..calls).for_each(|_| queue().unwrap()))
            });
            race(&graphs, stream, step, &mut times);
        }
        let [apart, together, again] = times.map(|times| median(times) * 1e3 / calls as f32);
        world.check().unwrap();
        assert!(download(&y) == download(&fused_y), "the two sides differ at M = {rows}");
        if rank == 0 {
            let ratios = format!("{:.3} | {:.3}", together / apart, again / apart);
            println!("| {ranks} | {depth} | {rows} | {apart:.1} | {together:.1} | {ratios} |");
        }
    }
}

/// Adds the milliseconds of each replay to `times`. The graphs take turns, so that all see the same
/// clocks.
fn race(graphs: &[Graph; SIDES], stream: Stream, step: &Barrier, times: &mut [Vec<f32>; SIDES]) {
    let mut events = [null_mut(); SIDES * (ROUNDS + 1)];
    // SAFETY: the events are made here and destroyed here, after the stream has passed them.
    unsafe {
        events.iter_mut().for_each(|event| driver!(cuEventCreate(event, 0)));
        step.wait();
        for (turn, &event) in events.iter().enumerate() {
            graphs[turn % SIDES].launch();
            driver!(cuEventRecord(event, stream.raw().cast()));
        }
        cuda::synchronise(stream);
        step.wait();
        // The first round uploads the graphs.
        for turn in SIDES..events.len() {
            let mut time = 0.0;
            driver!(cuEventElapsedTime_v2(&mut time, events[turn - 1], events[turn]));
            times[turn % SIDES].push(time);
        }
        events.into_iter().for_each(|event| driver!(cuEventDestroy_v2(event)));
    }
}

fn median(mut values: Vec<f32>) -> f32 {
    values.sort_by(f32::total_cmp);
    values[values.len() / 2]
}

/// Random bf16 values of both signs, between 1/128 and 1/32.
fn random(elements: usize) -> Allocation {
    let (memory, hasher) = (Allocation::new(2 * elements), RandomState::new());
    let word = |index| hasher.hash_one(index) & 0x80ff_80ff_80ff_80ff | 0x3c00_3c00_3c00_3c00;
    let words: Vec<u64> = (0..elements / 4).map(word).collect();
    // SAFETY: both sides hold these bytes.
    unsafe { driver!(cuMemcpyHtoD_v2(memory.0, words.as_ptr().cast(), 2 * elements)) };
    cuda::synchronise(Stream::DEFAULT);
    memory
}

fn download(tensor: &Tensor) -> Vec<u8> {
    let (mut bytes, from) = (vec![0; tensor.data.len()], tensor.data.address() as u64);
    // SAFETY: both sides hold these bytes.
    unsafe { driver!(cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), from, bytes.len())) };
    bytes
}

fn tensor<'a>(memory: &'a Allocation, dims: &[usize]) -> Tensor<'a> {
    let dims: Vec<_> = dims.iter().map(|&dim| dim as i64).collect();
    let desc = TensorDesc::new(DataType::Bf16 as i32, &dims).unwrap();
    // SAFETY: the memory has room for the largest shape, and outlives the graphs.
    Tensor { desc, data: unsafe { Buffer::new(memory.0 as *const _, desc.bytes().unwrap()) } }
}
