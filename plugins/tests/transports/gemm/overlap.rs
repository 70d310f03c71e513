//! GEMMs of many rows, which are summed chunk by chunk while the next is multiplied.

use std::time::{Duration, Instant};

use mdtrt_comm::DataType::{Bf16, Fp4, Fp8};
use mdtrt_comm::settings::TestLink;

use super::Gemm;
use crate::case::Case;
use crate::channels::assert_fails;
use crate::cuda::{Graph, trace};
use crate::job::{Job, Transport, note, tests};
use crate::numbers::mix;
use crate::rank::Rank;

const PAIR: &[u32] = &[0, 1];
/// In bf16, enough for several chunks on any link. The last is short.
const SIZES: [usize; 3] = [1101, 32, 8192];

/// `peer` overlaps only between GPUs, so there each rank acts as if it had its own.
fn job(transport: Transport, size: u32) -> Job {
    let mut job = Job::new(transport, size);
    if transport == Transport::Peer {
        job.settings.test_link = Some(TestLink::NvLink);
        job.has_processes = true;
    }
    job
}

tests!(chunks_match_fp64: peer, shm, nccl);
fn chunks_match_fp64(transport: Transport) {
    job(transport, 2).run(|rank| {
        rank.meet(PAIR);
        let mut plain = Gemm::new(false, (Fp8, Bf16), SIZES, &[1, 0]);
        (plain.per_row, plain.case.norm.has_bias) = ([true; 2], true);
        plain.check(rank, true);
        plain.check(rank, false);
        // Threads must load cuBLASLt's kernels by a capture.
        let in_graph = !rank.job.has_processes;
        Gemm::new(true, (Fp4, Bf16), SIZES, PAIR).check_quantised(rank, in_graph);
    });
}

tests!(a_sum_is_queued_before_the_next_gemm_unless_that_is_deep: peer, shm, nccl);
fn a_sum_is_queued_before_the_next_gemm_unless_that_is_deep(transport: Transport) {
    job(transport, 2).run_alone(|rank| {
        rank.meet(PAIR);
        // The pair's K are 32 and 64, and then 3088 and 6176.
        for k in [32, 3088] {
            let gemm = Gemm::new(false, (Bf16, Bf16), [4096, k, 2048], PAIR);
            let ((mut plugin, staged), stream) = (gemm.stage(rank), rank.stream());
            rank.barrier();
            let work = trace(stream, || staged.enqueue(&mut plugin, stream).unwrap());
            rank.barrier();
            let has = |name: &str, marks: &[&str]| marks.iter().any(|mark| name.contains(mark));
            let is_sum = |name: &&String| has(name, &["_shot", "nccl"]);
            let is_ours = |name: &String| has(name, &["pieces", "guard", "copy", "poison"]);
            let later = || work.iter().skip_while(|name| !is_sum(name));
            let overlaps = later().any(|name| !is_sum(&name) && !is_ours(name));
            let is_whole = gemm.k(rank.rank) > 6144 && transport != Transport::Shm;
            assert!(later().filter(is_sum).count() >= 2 && overlaps != is_whole, "{work:?}");
        }
    });
}

tests!(replays_follow_changing_data: shm, nccl);
fn replays_follow_changing_data(transport: Transport) {
    let mut job = job(transport, 2);
    job.settings.timeout = Duration::from_secs(5);
    // Only threads on NCCL have its window, and processes take milliseconds to change turns.
    let replays = match transport {
        _ if job.has_processes => [10, 3],
        Transport::Nccl => [10_000, 100],
        _ => [100, 30],
    };
    job.run(|rank| {
        rank.meet(PAIR);
        check_replays(rank, [128, 32, 4096], replays[0]);
        check_replays(rank, SIZES, replays[1]);
    });
}

fn check_replays(rank: &mut Rank, mkh: [usize; 3], replays: u64) {
    let gemm = Gemm::new(false, (Bf16, Bf16), mkh, PAIR);
    let versions = [1, 2, 3].map(|seed| {
        let gemm = Gemm { case: Case { seed, ..gemm.case.clone() }, ..gemm };
        (gemm.inputs(rank.rank), gemm.check(rank, true))
    });
    let ((mut plugin, staged), stream) = (gemm.stage(rank), rank.stream());
    rank.barrier();
    let graph = Graph::capture(stream, || staged.enqueue(&mut plugin, stream).unwrap());
    rank.barrier();
    let (mut version, start) = (0, Instant::now());
    for replay in 0..replays {
        version = (version + 1 + mix(0, replay) as usize % 2) % versions.len();
        let (inputs, expected) = &versions[version];
        rank.arena.clear();
        let output = (staged.outputs[0].desc, None);
        for (desc, content) in
            inputs.iter().map(|(desc, it)| (*desc, Some(&it[..]))).chain([output])
        {
            rank.arena.place(desc, content, 0);
        }
        rank.arena.upload();
        graph.launch();
        rank.finish().unwrap();
        assert!(rank.arena.view(&staged.outputs[0]) == expected[0], "replay {replay} is wrong");
    }
    rank.barrier();
    note(format_args!("{replays} replays of {mkh:?} were right, in {:.1?}", start.elapsed()));
}

tests!(a_call_in_chunks_counts_once_and_is_compared_whole: peer, shm, nccl);
fn a_call_in_chunks_counts_once_and_is_compared_whole(transport: Transport) {
    job(transport, 2).run(|rank| {
        rank.meet(PAIR);
        // Their chunks are alike, and one has more of them.
        let gemm = |rows| Gemm::new(true, (Bf16, Bf16), [rows, 32, 8192], PAIR);
        gemm(1024).check(rank, true);
        let (mut plugin, staged) = gemm(1024 + 512 * rank.rank as usize).stage(rank);
        let status = staged.enqueue(&mut plugin, rank.stream()).and(rank.finish());
        assert_fails(status, &["call 3,", "of bf16 [1024, 8192]", "of bf16 [1536, 8192]"]);
        rank.verify_poisoned(&staged).unwrap();
    });
}

tests!(a_failure_in_the_last_chunk_poisons_the_first: peer, shm);
fn a_failure_in_the_last_chunk_poisons_the_first(transport: Transport) {
    let mut job = job(transport, 2);
    job.settings.timeout = Duration::from_secs(1);
    job.run(|rank| {
        rank.meet(PAIR);
        let mut gemm = Gemm::new(true, (Bf16, Bf16), SIZES, PAIR);
        gemm.case.norm.quant = Some((Fp4, 0.5));
        let ((mut plugin, staged), stream) = (gemm.stage(rank), rank.stream());
        rank.barrier();
        // Rank 1 leaves out its last sum and the check after it, and on `shm` two norms between them.
        let dropped = if transport == Transport::Shm { 4 } else { 2 };
        let queue = || staged.enqueue(&mut plugin, stream).unwrap();
        let graph = Graph::capture_short(stream, dropped * rank.rank as usize, queue);
        rank.barrier();
        graph.launch();
        if rank.rank == 0 {
            assert_fails(rank.finish(), &["call 1,", "timed out"]);
            rank.verify_poisoned(&staged).unwrap();
        }
        rank.barrier();
    });
}
