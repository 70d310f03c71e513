//! Two calls of one rank at the same time.

use std::thread;
use std::time::{Duration, Instant};

use mdtrt_comm::DataType::{Bf16, Fp32};
use mdtrt_comm::{Result, Stream};
use mdtrt_plugins::{Plugin, connect};

use crate::case::Case;
use crate::channels::{assert_fails, key};
use crate::cuda::{foreign_stream, is_idle, synchronise};
use crate::gemm::Gemm;
use crate::job::{Job, Transport, tests};
use crate::rank::{Rank, Staged};

/// Runs the cases on two streams, or on the host two threads. Odd ranks start with the second.
fn side_by_side(
    rank: &mut Rank,
    plugins: &mut [Plugin; 2],
    cases: [Case; 2],
) -> (Result<()>, [Staged; 2]) {
    rank.arena.clear();
    let staged = [0, 1].map(|it| rank.stage(cases[it].clone(), &plugins[it]));
    rank.arena.upload();
    let mut calls: Vec<_> = plugins.iter_mut().zip(&staged).zip(rank.arena.streams).collect();
    calls.rotate_left(rank.rank as usize % 2);
    let queued = thread::scope(|scope| {
        calls.into_iter().try_for_each(|((plugin, staged), stream)| {
            // Long enough for the first kernel to start, even if other processes share the GPU.
            thread::sleep(Duration::from_millis(50));
            if rank.transport() != Transport::Host {
                return staged.enqueue(plugin, stream);
            }
            // A failure shows in the world.
            scope.spawn(|| staged.enqueue(plugin, Stream::DEFAULT));
            Ok(())
        })
    });
    (queued.and(rank.finish()), staged)
}

/// The last case fills the share of the GPU that a channel may take.
fn check_both(rank: &mut Rank, plugins: &mut [Plugin; 2], case: &Case) {
    let most = if rank.transport().has_kernels() { 500 } else { 20 };
    for rows in [1, 7, most] {
        let dims = vec![rows, case.dims[1]];
        let cases = [0, 1].map(|seed| Case { seed, dims: dims.clone(), ..case.clone() });
        let (status, staged) = side_by_side(rank, plugins, cases);
        status.unwrap();
        for staged in &staged {
            let verdict = rank.verify(staged);
            rank.report(&staged.case, verdict);
        }
    }
}

tests!(contexts_and_channels_run_in_opposite_orders: host, peer, shm, nccl);
fn contexts_and_channels_run_in_opposite_orders(transport: Transport) {
    let case = Case::norm(1, 4096, &[0, 1]);
    Job::new(transport, 2).run(|rank| {
        let layer = case.layer(2);
        let mut contexts = [layer.attach(), layer.attach()];
        let mut channels = [0, 1].map(|channel| rank.plugin(&Case { channel, ..case.clone() }));
        connect(&rank.world, None, rank.stream()).unwrap();
        rank.barrier();
        check_both(rank, &mut contexts, &case);
        // The kernel for unaligned rows needs the most registers.
        check_both(rank, &mut channels, &Case { dtype: Fp32, ..Case::norm(1, 4095, &[0, 1]) });
        check_both(rank, &mut channels, &case);

        // One rank alone makes a context again.
        if rank.rank == 0 {
            contexts[0] = layer.duplicate();
            contexts[0] = layer.attach();
        }
        check_both(rank, &mut contexts, &case);
    });
}

tests!(a_plan_that_is_deserialised_twice_runs_in_opposite_orders: host, peer, shm, nccl);
fn a_plan_that_is_deserialised_twice_runs_in_opposite_orders(transport: Transport) {
    let case = Case::norm(1, 4096, &[0, 1]);
    Job::new(transport, 2).run(|rank| {
        let mut contexts = [case.layer(2).attach(), case.layer(2).attach()];
        connect(&rank.world, None, rank.stream()).unwrap();
        rank.barrier();
        check_both(rank, &mut contexts, &case);
    });
}

tests!(a_waiting_grid_leaves_room_for_our_other_kernels: peer, shm);
fn a_waiting_grid_leaves_room_for_our_other_kernels(transport: Transport) {
    Job::new(transport, 3).run(|rank| {
        let group: &[u32] = if rank.rank == 2 { &[2] } else { &[0, 1] };
        rank.meet(group);
        // Blocks of one to eight warps, alone and in clusters, with and without shared memory.
        let norms = [64, 576, 4095, 4096, 6144, 8192].map(|hidden| Case::norm(300, hidden, group));
        let sums = [1, 1 << 17, 1 << 20].map(|length| Case::sum(length, group));
        let cases = [&norms[..], &sums].concat();
        for (waiting, other) in cases.iter().flat_map(|a| cases.iter().map(move |b| (a, b))) {
            let (mut plugin, staged) = rank.prepare(if rank.rank == 2 { other } else { waiting });
            // Rank 0 waits on every multiprocessor until rank 2 has finished.
            for turn in [0, 2, 1] {
                rank.barrier();
                if turn != rank.rank {
                    continue;
                }
                staged.enqueue(&mut plugin, rank.stream()).unwrap();
                if turn == 0 {
                    thread::sleep(Duration::from_millis(50));
                } else if turn == 2 && !ends_soon(rank.stream()) {
                    rank.report::<()>(other, Err(format!("kept out by {waiting}")));
                }
            }
            rank.finish().unwrap();
            rank.verify(&staged).unwrap();
        }
    });
}

fn ends_soon(stream: Stream) -> bool {
    let start = Instant::now();
    while !is_idle(stream) && start.elapsed() < Duration::from_secs(1) {
        thread::yield_now();
    }
    is_idle(stream)
}

tests!(engines_with_large_kernels_run_in_opposite_orders: peer, shm);
fn engines_with_large_kernels_run_in_opposite_orders(transport: Transport) {
    Job::new(transport, 2).in_processes().run(|rank| {
        // An engine is a GEMM, whose blocks need whole multiprocessors, and then a large norm.
        let engine = |channel| {
            let mut gemm = Gemm::new(false, (Bf16, Bf16), [1024, 512, 1024], &[rank.rank]);
            gemm.case.channel = channel;
            (gemm, Case { channel, ..Case::norm(300, 8192, &[0, 1]) })
        };
        let engines = [0, 1].map(engine);
        let mut plugins = engines.each_ref().map(|(it, norm)| [it.plugin(2), rank.plugin(norm)]);
        connect(&rank.world, None, rank.stream()).unwrap();
        let staged = [0, 1].map(|it| {
            let ((gemm, norm), plugins) = (&engines[it], &plugins[it]);
            let inputs = gemm.inputs(rank.rank);
            let gemm = rank.stage_inputs(gemm.case.clone(), &inputs, &plugins[0]);
            [gemm, rank.stage(norm.clone(), &plugins[1])]
        });
        rank.arena.upload();
        let streams = rank.arena.streams;
        // The first time loads cuBLASLt's kernels, which would wait for the GPU.
        for order in [[0, 1], [rank.rank as usize, 1 - rank.rank as usize]] {
            rank.barrier();
            for engine in order {
                for (staged, plugin) in staged[engine].iter().zip(&mut plugins[engine]) {
                    staged.enqueue(plugin, streams[engine]).unwrap();
                }
                thread::sleep(Duration::from_millis(200));
            }
            rank.finish().unwrap();
            staged.iter().for_each(|[_, norm]| drop(rank.verify(norm).unwrap()));
        }
    });
}

tests!(two_calls_at_once_fail_the_group: host, peer, shm, nccl);
fn two_calls_at_once_fail_the_group(transport: Transport) {
    let case = Case::sum(5000, &[0, 1]);
    let phrases = ["at once", "`channel`", "`has_after`"];
    Job::new(transport, 2).run(|rank| {
        rank.meet(&case.group);
        if rank.rank == 0 {
            let mut plugins = [(); 2].map(|()| rank.plugin(&case));
            let (status, staged) = side_by_side(rank, &mut plugins, [case.clone(), case.clone()]);
            assert_fails(status, &phrases);
            staged.iter().try_for_each(|staged| rank.verify_poisoned(staged)).unwrap();
        }
        rank.barrier();
        if rank.rank == 1 {
            // What the first call sent may complete one call here.
            assert_fails(rank.attempt(&case).and_then(|()| rank.attempt(&case)), &phrases);
        }
    });
}

tests!(a_stream_of_an_unsuitable_context_is_refused: peer, shm, nccl);
fn a_stream_of_an_unsuitable_context_is_refused(transport: Transport) {
    Job::new(transport, 1).in_processes().run(|rank| {
        let (case, foreign) = (Case::sum(10, &[0]), foreign_stream());
        if transport == Transport::Nccl {
            return assert_fails(rank.world.channel(&key(0, 1), foreign), &["primary context"]);
        }
        rank.meet(&[0]);
        let (mut plugin, staged) = rank.prepare(&case);
        assert_fails(staged.enqueue(&mut plugin, foreign), &["another GPU or CUDA context"]);
        synchronise(foreign);
        rank.check(&case);
    });
}
