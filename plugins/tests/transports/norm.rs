//! The fused all-reduce, residual and norm.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::iter::repeat;

use mdtrt_comm::DataType::{self, Bf16, Fp4, Fp8, Fp16, Fp32};

use crate::case::{Case, Norm, desc};
use crate::collectives::{ALGORITHMS, each_split, sample};
use crate::job::{Job, Transport, tests};
use crate::numbers::{FLOATS, compare_bits, decode, encode, mix, pack, pick};
use crate::rank::{Outputs, Rank};
use crate::reference::verify_quantised;

const BATCHES: [usize; 8] = [1, 4, 8, 16, 32, 64, 128, 256];
const HIDDEN: [usize; 10] = [0, 1, 64, 100, 576, 2880, 4097, 8192, 32768, 70_000];

pub fn table(transport: Transport, group: &[u32]) -> Vec<Case> {
    // On a GPU the last batch has more rows than run at once.
    let batch = if transport.has_kernels() { 400_000 } else { 20_000 };
    let mut cases = Vec::new();
    for (dtype, hidden) in FLOATS.into_iter().flat_map(|dtype| HIDDEN.map(|it| (dtype, it))) {
        for rows in [0, 1, 3, 6, batch / hidden.max(100)] {
            let seed = cases.len() as u64;
            let flag = |bit: u32| mix(group.len() as u64, seed) >> bit & 1 == 1;
            let (is_layer_norm, has_batch) = (flag(8), rows % 3 == 0 && flag(9));
            let norm = Norm {
                is_layer_norm,
                has_shift: is_layer_norm && flag(10),
                has_gate: flag(11) && (is_layer_norm || flag(12)),
                per_batch: [13, 14, 15].map(|bit| has_batch && flag(bit)),
                wide_modulation: flag(16),
                // A thousand times the spread.
                mean: if is_layer_norm && flag(17) {
                    1000.0 * (1 + group.len()) as f32
                } else {
                    0.0
                },
                has_bias: flag(0),
                weight_offset: flag(1).into(),
                wide_weight: flag(2),
                outliers: flag(3),
                ..Norm::default()
            };
            let dims = match has_batch {
                true => &[3, rows / 3, hidden][..],
                false if flag(4) => &[rows, hidden],
                false => &[1, rows, hidden],
            };
            let mut case = Case::with_norm(dtype, dims, group);
            if flag(7) {
                case.group.sort();
            }
            cases.push(Case { norm, is_skewed: flag(5), is_chained: flag(6), seed, ..case });
        }
    }
    cases
}

pub fn check_table(rank: &mut Rank, group: &[u32], one_in: u64, round: u64) {
    rank.meet(group);
    for case in sample(rank.transport(), table(rank.transport(), group), one_in, round) {
        let plain = rank.check(&case);
        let has_blocks = case.dims.last().unwrap() % 16 == 0;
        for &format in if has_blocks { &[Fp8, Fp4][..] } else { &[Fp8] } {
            // A power of two makes ties, and a small scale saturates.
            let quant = Some((format, pick(&[0.5, 0.003, 0.7], mix(4, case.seed))));
            let case = Case { norm: Norm { quant, ..case.norm }, ..case.clone() };
            if let (Some(outputs), Some(plain)) = (rank.check(&case), &plain) {
                rank.report(&case, verify_quantised(&case, &plain[0], &outputs));
            }
        }
    }
}

/// The host has one algorithm.
fn each_algorithm(rank: &mut Rank, mut check: impl FnMut(&mut Rank)) {
    for &limit in &ALGORITHMS[..if rank.transport().has_kernels() { 2 } else { 1 }] {
        rank.job.settings.oneshot_bytes = limit;
        rank.renew();
        check(rank);
    }
}

tests!(a_pair: host, peer, shm);
fn a_pair(transport: Transport) {
    Job::new(transport, 2).run(|rank| each_algorithm(rank, |it| check_table(it, &[0, 1], 1, 0)));
}

tests!(groups_of_one_to_eight: host, peer, shm);
fn groups_of_one_to_eight(transport: Transport) {
    let one_in = if transport == Transport::Host { 5 } else { 2 };
    Job::new(transport, 8).run(|rank| {
        each_algorithm(rank, |rank| {
            each_split(rank, |rank, group, round| check_table(rank, group, one_in, round));
        });
    });
}

/// Equal on all ranks: RMSNorm with a bias, or LayerNorm with a shift and a gate too.
fn modulated(is_layer_norm: bool) -> Norm {
    let (has_shift, has_gate) = (is_layer_norm, is_layer_norm);
    Norm {
        is_layer_norm,
        has_shift,
        has_gate,
        has_bias: true,
        same_residual: true,
        ..Norm::default()
    }
}

tests!(weights_for_each_batch_entry_leave_the_first_entrys_bits: host, peer, shm, nccl);
fn weights_for_each_batch_entry_leave_the_first_entrys_bits(transport: Transport) {
    Job::new(transport, 2).run(|rank| {
        rank.meet(&[0, 1]);
        for (is_layer_norm, hidden) in [(false, 4096), (false, 333), (true, 4096), (true, 333)] {
            let [alone, first] = [1, 3].map(|batch| {
                let norm = Norm { per_batch: [true; 3], ..modulated(is_layer_norm) };
                let case = Case { dims: vec![batch, 5, hidden], norm, ..Case::norm(0, 0, &[0, 1]) };
                rank.check(&case).map(|outputs| outputs[0][..2 * 5 * hidden].to_vec())
            });
            assert!(alone.is_some() && alone == first, "hidden {hidden}");
        }
    });
}

tests!(a_rows_bits_depend_on_nothing_else: host, peer, shm);
fn a_rows_bits_depend_on_nothing_else(transport: Transport) {
    const ROW: usize = 5;
    let batch = if transport.has_kernels() { 1_000_000 } else { 0 };
    // The first row, the number of rows, and whether they are unaligned.
    let batches = |hidden: usize| {
        [(ROW, 1, false), (ROW, 1, true), (3, 3, true), (0, 6 + batch / hidden, false)]
    };
    Job::new(transport, 3).run(|rank| {
        let mut firsts = HashMap::new();
        each_algorithm(rank, |rank| {
            rank.meet(&[0, 1, 2]);
            for ((dtype, is_layer_norm), hidden) in
                [(Fp32, false), (Bf16, false), (Fp32, true), (Bf16, true)]
                    .into_iter()
                    .flat_map(|it| [100, 2880, 8192, 70_000].map(|hidden| (it, hidden)))
            {
                for (first, rows, is_skewed) in batches(hidden) {
                    let (norm, case) = (
                        modulated(is_layer_norm),
                        Case::with_norm(dtype, &[rows, hidden], &[2, 0, 1]),
                    );
                    let case = Case { first: first * hidden, is_skewed, norm, ..case };
                    let (length, y) = (dtype.bytes(hidden), rank.check(&case));
                    let row = y.map(|y| y[0][(ROW - first) * length..][..length].to_vec());
                    let hashes =
                        rank.gather(BuildHasherDefault::<DefaultHasher>::new().hash_one(&row));
                    let is_shared = hashes.iter().all(|&hash| hash == hashes[0]);
                    rank.report(&case, is_shared.then_some(()).ok_or("ranks differ".into()));
                    if let Some(row) = row {
                        let alone =
                            firsts.entry((dtype, is_layer_norm, hidden)).or_insert(row.clone());
                        rank.report(&case, compare_bits("the row", dtype, (&row, alone)));
                    }
                }
            }
        });
    });
}

/// Runs `case` with unaligned tensors on no rank, on one, and on all. Those get the general kernels.
fn check_bits(rank: &mut Rank, case: Case, firsts: &mut HashMap<String, Outputs>) {
    for is_skewed in [false, rank.rank == 1, true] {
        let skewed = Case { is_skewed, ..case.clone() };
        if let Some(outputs) = rank.check(&skewed) {
            let first = firsts.entry(case.to_string()).or_insert(outputs.clone());
            rank.report(&skewed, compare_bits("y", case.dtype, (&outputs[0], &first[0])));
        }
    }
}

/// The `nth` of a series that goes through the kinds of norm, and through widths that fill their tiles
/// and their last lines, and that do not.
fn nth_kind(nth: usize, dtype: DataType, rows: usize, group: &[u32]) -> Case {
    let norm = match nth % 4 {
        0 => modulated(false),
        1 => modulated(true),
        2 => Norm { has_gate: false, ..modulated(true) },
        _ => Norm { per_batch: [true; 3], ..modulated(true) },
    };
    let hidden = [4096, 2880, 5120, 576, 7168][nth % 5];
    let rows = (rows * 4096 / hidden).max(1);
    let dims = if rows >= 7 { [rows / 7, 7, hidden] } else { [1, rows, hidden] };
    Case { norm, seed: nth as u64, ..Case::with_norm(dtype, &dims, group) }
}

tests!(the_kernels_for_one_group_size_give_the_general_kernels_bits: peer, shm);
fn the_kernels_for_one_group_size_give_the_general_kernels_bits(transport: Transport) {
    for size in [2, 4, 8] {
        Job::new(transport, size).run(|rank| {
            let (group, mut firsts) = (rank.everyone(), HashMap::new());
            each_algorithm(rank, |rank| {
                rank.meet(&group);
                // Steps get deeper as the batch outgrows the grid, so doubling it finds each depth.
                for (at, rows) in BATCHES.into_iter().enumerate() {
                    for (kind, dtype) in [(0, Bf16), (0, Fp16), (1, Fp16), (2, Bf16), (3, Bf16)] {
                        let case = nth_kind(4 * at + kind, dtype, rows, &group);
                        check_bits(rank, case, &mut firsts);
                    }
                }
            });
        });
    }
}

tests!(blocks_that_are_no_cluster_give_a_clusters_bits: peer, shm);
fn blocks_that_are_no_cluster_give_a_clusters_bits(transport: Transport) {
    for size in [3, 4] {
        Job::new(transport, size).run(|rank| {
            let (group, mut firsts) = (rank.everyone(), HashMap::new());
            for test_no_clusters in [false, true] {
                rank.job.settings.test_no_clusters = test_no_clusters;
                rank.renew();
                rank.meet(&group);
                for nth in 0..20 {
                    let (dtype, rows) = (FLOATS[nth % 3], [1, 3][nth / 10]);
                    check_bits(rank, nth_kind(nth, dtype, rows, &group), &mut firsts);
                }
            }
        });
    }
}

/// Quantises, with a scale of 0.5, one row where y is `weights` and one where it is their negation.
fn quantise(rank: &mut Rank, weights: &[f32], format: DataType) -> Outputs {
    let (hidden, norm) = (weights.len(), Norm { wide_weight: true, ..Norm::default() });
    let case = Case::with_norm(Bf16, &[2, hidden], &[0]);
    let case = Case { norm: Norm { quant: Some((format, 0.5)), ..norm }, ..case };
    let (mut plugin, mut staged) = rank.prepare(&case);
    let inputs = &mut staged.inputs;
    // So large that epsilon is lost.
    let x = [65536.0, -65536.0].map(|x| vec![x; hidden]).concat();
    inputs[0] = rank.arena.place(inputs[0].desc, Some(&encode(Bf16, x)), 0);
    inputs[2] = rank.arena.place(desc(Fp32, &[hidden]), Some(&encode(Fp32, weights.to_vec())), 0);
    rank.arena.upload();
    staged.enqueue(&mut plugin, rank.stream()).and(rank.finish()).unwrap();
    rank.outputs(&staged).unwrap()
}

tests!(quantising_gives_the_codes_worked_out_by_hand: host, peer, shm);
fn quantising_gives_the_codes_worked_out_by_hand(transport: Transport) {
    Job::new(transport, 1).run(|rank| {
        // In bf16, 0.5313 becomes 0.53125, which scales to a tie between 1 and 1.125.
        let fp8 = quantise(rank, &[0.5, 1.5, 1000.0, 0.5313], Fp8);
        assert_eq!(fp8[0], [0x38, 0x44, 0x7e, 0x38, 0xb8, 0xc4, 0xfe, 0xb8]);

        let mut weights = [0.0; 48];
        weights[..4].copy_from_slice(&[12.0, 1.0, -5.0, 7.0]);
        weights[16] = 1e-9;
        weights[32..34].copy_from_slice(&[f32::NAN, 1.0]);
        let nvfp4 = quantise(rank, &weights, Fp4);
        // The first block's scale is 12 / 6 / 0.5 = 4, so it holds 6, 0.5, -2.5 -> -2, 3.5 -> 4.
        assert_eq!(nvfp4[2], [0x48, 0, 0x7f, 0x48, 0, 0x7f]);
        assert_eq!(nvfp4[0][..24], [&[0x17, 0x6c][..], &[0; 22]].concat());
        assert_eq!(nvfp4[0][24..], [&[0x9f, 0xe4][..], &[0x88; 6], &[0; 16]].concat());
    });
}

tests!(every_16_bit_value_gets_the_fp8_code_of_its_quotient: host, peer);
fn every_16_bit_value_gets_the_fp8_code_of_its_quotient(transport: Transport) {
    const VALUES: usize = 1 << 16;
    // Short scales make ties, and their neighbours come nearest to one.
    let short = [1.0_f32, 1.125, 1.5, 1.75, 3.0 / 1024.0, 448.0, -0.625];
    let scales = short.into_iter().flat_map(|it| [it.next_down(), it, it.next_up()]);
    let scales = Vec::from_iter(scales.chain([0.003, 0.7, 1e-20, 1e20]));
    Job::new(transport, 1).run(|rank| {
        for (dtype, &scale) in [Fp16, Bf16].into_iter().flat_map(|it| repeat(it).zip(&scales)) {
            let quant = Some((Fp8, scale));
            let norm = Norm { is_layer_norm: true, has_shift: true, quant, ..Norm::default() };
            let case = Case { norm, ..Case::with_norm(dtype, &[1, VALUES], &[0]) };
            // With no weight, y is the shift, except that NaNs and -0 need not keep their bits.
            let values = decode(dtype, &pack(dtype, 0..VALUES as u64));
            let y = encode(dtype, values.iter().map(|it| if it.is_nan() { 0.0 } else { it + 0.0 }));
            let mut contents = case.inputs(0);
            contents[2].1.fill(0);
            contents[3].1.clone_from(&y);
            rank.arena.clear();
            let mut plugin = rank.plugin(&case);
            let staged = rank.stage_inputs(case.clone(), &contents, &plugin);
            rank.arena.upload();
            staged.enqueue(&mut plugin, rank.stream()).and(rank.finish()).unwrap();
            let outputs = rank.outputs(&staged).unwrap();
            rank.report(&case, verify_quantised(&case, &y, &outputs));
        }
    });
}

tests!(layer_norm_is_accurate_at_every_ratio_of_mean_to_spread: host, peer);
fn layer_norm_is_accurate_at_every_ratio_of_mean_to_spread(transport: Transport) {
    Job::new(transport, 2).run(|rank| {
        rank.meet(&[0, 1]);
        for (dtype, hidden) in [Fp16, Bf16].into_iter().flat_map(|it| repeat(it).zip([72, 2880])) {
            for mean in [2.0, 7.0, 32.0, 100.0, 256.0, 30_000.0] {
                let norm = Norm { is_layer_norm: true, mean, ..Norm::default() };
                rank.check(&Case { norm, ..Case::with_norm(dtype, &[8, hidden], &[0, 1]) });
            }
        }
    });
}
