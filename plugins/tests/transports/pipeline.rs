//! `Send` and `Recv`.

use mdtrt_comm::Collective::Broadcast;
use mdtrt_comm::DataType::{self, Bf16, Bool, Fp32, Int8, Int64};
use mdtrt_comm::Result;
use mdtrt_plugins::Plugin;

use crate::case::{Case, desc};
use crate::channels::assert_fails;
use crate::cuda::Graph;
use crate::job::{Job, Transport, tests};
use crate::numbers::compare_bits;
use crate::rank::{Rank, Staged};

/// The sender's tensor is that of a broadcast from `from`.
fn hop(dtype: DataType, dims: &[usize], [from, to]: [u32; 2]) -> Case {
    Case::new(Broadcast(from), dtype, dims, &[to, from])
}

/// This rank's end. A receiver takes the first length from the second axis of another tensor.
fn stage(rank: &mut Rank, case: &Case, is_sender: bool) -> (Plugin, Staged) {
    let (root, size) = (case.collective.root().unwrap(), rank.job.size);
    let (plugin, inputs) = if is_sender {
        let case = Case { is_chained: true, ..case.clone() };
        (case.context_of("Send", &format!("root={root}"), size), case.inputs(rank.rank))
    } else {
        let mut lengths = Vec::from_iter(case.dims.iter().map(usize::to_string));
        lengths.first_mut().into_iter().for_each(|it| *it = "-2".into());
        let own = format!("root={root} dtype={} shape={}", case.dtype, lengths.join(","));
        let like = case.dims.first().map(|&length| (desc(Int8, &[0, length]), Vec::new()));
        (case.context_of("Recv", &own, size), Vec::from_iter(like))
    };
    let staged = rank.stage_inputs(case.clone(), &inputs, &plugin);
    (plugin, staged)
}

fn verify(rank: &mut Rank, staged: &Staged) {
    let (case, output) = (&staged.case, rank.outputs(staged).unwrap().remove(0));
    let from = case.collective.root().unwrap();
    let expected = if rank.rank == from { vec![0; 4] } else { case.inputs(from).remove(0).1 };
    rank.report(case, compare_bits("the output", Int8, (&output, &expected)));
}

tests!(tensors_pass_down_three_stages: host, peer, shm, nccl);
fn tensors_pass_down_three_stages(transport: Transport) {
    let tensors: [(DataType, &[usize]); 5] =
        [(Bf16, &[7, 576]), (Bool, &[13]), (Int64, &[]), (Fp32, &[0, 3]), (Bf16, &[301, 4097])];
    Job::new(transport, 3).run(|rank| {
        let me = rank.rank;
        let hops = Vec::from_iter([[2, 0], [0, 1]].into_iter().filter(|it| it.contains(&me)));
        let stage_all = |rank: &mut Rank, (dtype, dims), seed| {
            rank.arena.clear();
            let stage = |&ends: &[u32; 2]| {
                let case = Case { seed, is_skewed: seed % 2 == 1, ..hop(dtype, dims, ends) };
                stage(rank, &case, ends[0] == me)
            };
            let calls = Vec::from_iter(hops.iter().map(stage));
            rank.arena.upload();
            calls
        };
        let met = stage_all(rank, tensors[0], 0);
        mdtrt_plugins::connect(&rank.world, None, rank.stream()).unwrap();
        drop(met);
        for (seed, tensor) in (0..).zip(tensors.repeat(2)) {
            let (mut calls, stream) = (stage_all(rank, tensor, seed), rank.stream());
            let mut queue =
                || calls.iter_mut().for_each(|(it, on)| on.enqueue(it, stream).unwrap());
            rank.barrier();
            let is_captured = transport != Transport::Host && seed >= 5;
            let graph = is_captured.then(|| Graph::capture(stream, &mut queue));
            rank.barrier();
            graph.as_ref().map_or_else(queue, Graph::launch);
            rank.finish().unwrap();
            calls.iter().for_each(|(_, staged)| verify(rank, staged));
            rank.barrier();
        }
    });
}

fn attempt(rank: &mut Rank, case: &Case, is_sender: bool) -> (Result<()>, Staged) {
    rank.arena.clear();
    let (mut plugin, staged) = stage(rank, case, is_sender);
    rank.arena.upload();
    (staged.enqueue(&mut plugin, rank.stream()).and(rank.finish()), staged)
}

tests!(a_receiver_that_expects_another_shape_fails_both_ends: host, peer, shm, nccl);
fn a_receiver_that_expects_another_shape_fails_both_ends(transport: Transport) {
    Job::new(transport, 2).run(|rank| {
        rank.meet(&[0, 1]);
        let case = hop(Fp32, [&[2, 3], &[3, 2]][rank.rank as usize], [0, 1]);
        let (status, staged) = attempt(rank, &case, rank.rank == 0);
        assert_fails(status, &["Send/Recv with root 0 of fp32 [2, 3]", "of fp32 [3, 2]"]);
        rank.verify_poisoned(&staged).unwrap();
    });
}

#[test]
fn a_rank_is_refused_the_other_end() {
    Job::new(Transport::Host, 2).run(|rank| {
        let (status, staged) = attempt(rank, &hop(Fp32, &[2], [0, 1]), rank.rank == 1);
        assert_fails(
            status,
            &[["rank 0 must run the Send", "rank 1 must run the Recv"][rank.rank as usize]],
        );
        rank.verify_poisoned(&staged).unwrap();
    });
}
