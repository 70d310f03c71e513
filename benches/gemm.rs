//! Times `GemmAllReduceRmsNorm` against cuBLASLt followed by `AllReduceRmsNorm`, at Llama-70B's
//! shapes in bf16. Ranks are threads, which take the GPUs in turn.
//!
//! The lone GEMM is `GemmAllReduce` in a group of one, which on `peer` queues cuBLASLt's kernels
//! and nothing else. So both sides have the same heuristic and workspace. The unfused side is timed
//! twice, to show how far equal work can differ.

mod common;

use std::hash::{BuildHasher, RandomState};

use common::cuda::{self, Allocation, Graph};
use common::{Rank, download, each_rank, median, tensor, upload};
use mdtrt_comm::Settings;

const HIDDEN: usize = 8192;
const DEPTHS: [usize; 2] = [8192, 28672];
const ROWS: [usize; 7] = [1, 8, 32, 128, 512, 2048, 4096];
const MOST_ROWS: usize = ROWS[ROWS.len() - 1];
/// Apart, fused, and apart again.
const SIDES: usize = 3;
/// A graph can be a little slow for as long as it lives, so each side is captured several times.
const CAPTURES: usize = 9;

fn main() {
    println!("| Ranks | K | M | Apart (µs) | Fused (µs) | Fused / apart | Apart again / apart |");
    println!("|---|---|---|---|---|---|---|");
    for ranks in [2, 4, 8] {
        each_rank(ranks, Settings::from_env().unwrap(), run);
    }
}

fn run(rank: &Rank) {
    let (ranks, stream) = (rank.ranks, rank.streams[0]);
    let mut fused = rank.plugin("GemmAllReduceRmsNorm epsilon=1e-5");
    let mut norm = rank.plugin("AllReduceRmsNorm epsilon=1e-5");
    let mut lone = rank.plugin(&format!("GemmAllReduce group={}", rank.number));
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
            // As the fused plugin does, so that waiting ranks leave room for the others' GEMMs.
            if ranks > cuda::gpu_count() {
                norm.enqueue(&[none, none, weight], &[none, none], stream)?;
            }
            norm.enqueue(&[x, residual, weight], &[y, sum], stream)
        };
        let mut together = || fused.enqueue(&[a, w, residual, weight], &[fused_y, sum], stream);
        let mut times = [const { Vec::new() }; SIDES];
        for _ in 0..CAPTURES {
            let graphs: [_; SIDES] = std::array::from_fn(|side| {
                let mut queue = || if side == 1 { together() } else { apart() };
                Graph::capture(stream, || (0..calls).for_each(|_| queue().unwrap()))
            });
            rank.race(&graphs, &mut times);
        }
        let [apart, together, again] = times.map(|times| median(times) * 1e3 / calls as f32);
        rank.world.check().unwrap();
        assert!(download(&y) == download(&fused_y), "the two sides differ at M = {rows}");
        if rank.number == 0 {
            let ratios = format!("{:.3} | {:.3}", together / apart, again / apart);
            println!("| {ranks} | {depth} | {rows} | {apart:.1} | {together:.1} | {ratios} |");
        }
    }
}

/// Random bf16 values of both signs, between 1/128 and 1/32.
fn random(elements: usize) -> Allocation {
    let hasher = RandomState::new();
    let word = |index| hasher.hash_one(index) & 0x80ff_80ff_80ff_80ff | 0x3c00_3c00_3c00_3c00;
    upload(&Vec::from_iter((0..elements / 4).map(word)))
}
