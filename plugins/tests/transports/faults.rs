//! Ranks that disagree, lag or leave.

use std::thread;
use std::time::{Duration, Instant};

use mdtrt_comm::Collective::{AllGather, AllReduce, AllToAll, Broadcast};
use mdtrt_comm::DataType::{Bf16, Fp8, Fp16};
use mdtrt_comm::{DataType, ErrorKind, ReduceOp, Stream};

use crate::case::{Case, Norm, SUM};
use crate::channels::{LIMIT, assert_fails, key};
use crate::cuda::without_default_stream;
use crate::gemm::Gemm;
use crate::graphs::Replay;
use crate::job::{Job, Transport, tests};
use crate::rank::Rank;

/// The start of how an error shows a case.
fn header(case: &Case) -> String {
    let title = if case.has_norm { case.name().into() } else { case.collective.to_string() };
    let Case { dtype, group, tag, .. } = case;
    format!("{title} of {dtype} {:?} (group {group:?}, tag {tag}", case.inputs(0)[0].0.shape)
}

tests!(any_disagreement_shows_both_sides_to_every_rank: host, peer, shm, nccl);
fn any_disagreement_shows_both_sides_to_every_rank(transport: Transport) {
    const ALL: &[u32] = &[0, 1, 2];
    let (small, large) = (Case::sum(100, ALL), Case::sum(100_000, ALL));
    let rooted = |root| Case { collective: Broadcast(root), ..large.clone() };
    let next = Case { tag: 9, ..small.clone() };
    let norm = Case::norm(2, 8192, ALL);
    let shaped = |collective, dims: &[usize], axis| Case {
        collective,
        dims: dims.into(),
        axis,
        ..small.clone()
    };
    let fused = |other| (norm.clone(), Case { norm: other, ..norm.clone() });
    // What ranks 0 and 2 call, and what rank 1 does. `next` follows, or what `next` displaced.
    let table = [
        (rooted(0), large.clone()),
        (rooted(0), rooted(1)),
        (small.clone(), Case { collective: AllReduce(ReduceOp::Max), ..small.clone() }),
        (small.clone(), Case { dtype: DataType::Int32, ..small.clone() }),
        (small.clone(), Case { dtype: Bf16, ..Case::sum(200, ALL) }),
        (large.clone(), Case { tag: 7, ..large.clone() }),
        (large.clone(), Case::sum(100_000, &[2, 1, 0])),
        (small.clone(), next.clone()),
        (small.clone(), Case::sum(101, ALL)),
        (large.clone(), Case::sum(0, ALL)),
        (Case::norm(2, 64, ALL), Case::norm(3, 64, ALL)),
        // Equal lengths.
        (Case { dtype: Fp16, ..small.clone() }, Case { dtype: Bf16, ..small.clone() }),
        (shaped(SUM, &[2, 3], 0), shaped(SUM, &[3, 2], 0)),
        (shaped(SUM, &[], 0), shaped(SUM, &[1], 0)),
        (shaped(AllGather, &[2, 3], 0), shaped(AllGather, &[3, 2], 0)),
        (
            Case { dims: vec![2, 3, 64], ..norm.clone() },
            Case { dims: vec![3, 2, 64], ..norm.clone() },
        ),
        (shaped(AllToAll, &[40], 0), shaped(AllGather, &[40], 0)),
        // Other algorithms and grids.
        (small.clone(), large.clone()),
        (large.clone(), small.clone()),
        (large.clone(), Case::sum(1_000_000, ALL)),
        // On `nccl` the guard's exchange changes form here.
        (Case::sum(16_384, ALL), Case::sum(16_385, ALL)),
        (Case::norm(8, 4096, ALL), Case::norm(4, 8192, ALL)),
        (Case::norm(1, 64, ALL), Case::norm(100, 8192, ALL)),
        (Case::norm(3, 8192, ALL), small.clone()),
    ];
    // The same for fields, with what the error says of rank 1's.
    let exchange = shaped(AllToAll, &[2, 6], 0);
    let fields = [
        ((shaped(AllGather, &[1, 6], 0), shaped(AllGather, &[1, 6], 1)), "axis 1"),
        ((exchange.clone(), Case { concat_axis: Some(1), ..exchange }), "concat_axis 1"),
        ((small.clone(), Case { model: 5, ..small.clone() }), "model 5"),
        (fused(Norm { has_bias: true, ..norm.norm }), "with a bias"),
        (fused(Norm { is_layer_norm: true, ..norm.norm }), "LayerNorm"),
        (fused(Norm { has_gate: true, ..norm.norm }), "with a gate"),
        (fused(Norm { epsilon: Some(0.5), ..norm.norm }), "epsilon 0.5"),
        (fused(Norm { weight_offset: 1.0, ..norm.norm }), "weight_offset 1.0"),
        (fused(Norm { quant: Some((Fp8, 1.0)), ..norm.norm }), "quant fp8"),
    ];
    let table = Vec::from_iter(table.into_iter().map(|pair| (pair, "")).chain(fields));
    let mut job = Job::new(transport, 3);
    job.settings.oneshot_bytes = Some(4096);
    // Threads would wait for each case's communicator to be freed.
    job.has_processes = transport == Transport::Nccl;
    job.run(|rank| {
        for ((usual, odd), field) in &table {
            rank.renew();
            rank.meet(ALL);
            rank.check(&small);
            let (first, second) = match rank.rank {
                1 => (odd, if odd.tag == next.tag { usual } else { &next }),
                _ => (usual, &next),
            };
            let phrases = ["call 2".into(), header(usual), header(odd), field.to_string()];
            let error =
                rank.attempt(first).map_or_else(|error| error.to_string(), |()| "no error".into());
            let shows_both = phrases.iter().all(|phrase| error.contains(phrase));
            rank.report(
                format_args!("{usual} against {odd}"),
                shows_both.then_some(()).ok_or(error),
            );
            assert_fails(rank.attempt(second), &[]);
        }
    });
}

tests!(a_laggard_is_waited_for: host, peer, shm, nccl);
fn a_laggard_is_waited_for(transport: Transport) {
    Job::new(transport, 2).run(|rank| {
        rank.meet(&[0, 1]);
        thread::sleep(Duration::from_millis(300) * rank.rank);
        rank.check(&Case::sum(1000, &[0, 1]));
    });
}

tests!(a_timeout_names_the_laggard_and_only_a_new_world_works: host, peer, shm, nccl);
fn a_timeout_names_the_laggard_and_only_a_new_world_works(transport: Transport) {
    const TIMEOUT: Duration = Duration::from_millis(300);
    let (case, usual) = (Case::norm(20, 4096, &[0, 1]), Job::new(transport, 2));
    let mut brief = usual.clone();
    brief.settings.timeout = TIMEOUT;
    brief.run(|rank| {
        rank.meet(&[0, 1]);
        if rank.rank == 0 {
            let (start, failure) = (Instant::now(), rank.attempt(&case));
            assert!((TIMEOUT..LIMIT).contains(&start.elapsed()), "{:?}", start.elapsed());
            assert_fails(
                failure.clone(),
                &["call 1", &header(&case), "for rank 1", "MDTRT_TIMEOUT"],
            );
            let first = rank.world.check().unwrap_err();
            assert_eq!(first.kind(), ErrorKind::GroupFailed);
            assert_fails(rank.attempt(&Case::sum(10, &[0, 1])), &[&first.to_string()]);
            assert!(mdtrt_comm::check().is_err());
            // Time for the news to travel.
            thread::sleep(TIMEOUT);
        }
        rank.barrier();
        if rank.rank == 1 {
            // What rank 0 sent before it gave up may complete one call.
            let failure = rank.attempt(&case).and_then(|()| rank.attempt(&case));
            assert_fails(failure, &["rank 0 has failed", "timed out"]);
        }
        rank.job = usual.clone();
        rank.renew();
        rank.meet(&[0, 1]);
        rank.check(&case);
    });
}

tests!(a_timeout_names_the_one_late_rank_of_many: host, peer, shm, nccl);
fn a_timeout_names_the_one_late_rank_of_many(transport: Transport) {
    let (case, mut job) = (Case::sum(1000, &[0, 1, 2, 3]), Job::new(transport, 4));
    job.settings.timeout = Duration::from_secs(2);
    job.run(|rank| {
        rank.meet(&case.group);
        if rank.rank != 2 {
            assert_fails(rank.attempt(&case), &["call 1", "waiting for rank 2;"]);
        }
        rank.barrier();
    });
}

tests!(a_rank_that_leaves_fails_only_the_calls_that_it_did_not_make: host, peer, shm, nccl);
fn a_rank_that_leaves_fails_only_the_calls_that_it_did_not_make(transport: Transport) {
    let rounds = transport.pick([20, 6, 1]);
    Job::new(transport, 3).run(|rank| {
        for length in [100_000, 1].into_iter().cycle().take(rounds) {
            let case = Case::sum(length, &[0, 1, 2]);
            rank.renew();
            rank.meet(&case.group);
            rank.attempt(&case).unwrap();
            match rank.rank {
                1 => rank.forget_world(),
                _ => assert_fails(
                    rank.attempt(&case),
                    &["call 2", "rank 1 has left", "--iterations"],
                ),
            }
        }
    });
}

tests!(a_rank_that_leaves_before_its_call_has_run_is_missed_afterwards: peer, shm);
fn a_rank_that_leaves_before_its_call_has_run_is_missed_afterwards(transport: Transport) {
    let case = Case::sum(1000, &[0, 1]);
    Job::new(transport, 2).in_processes().run(|rank| {
        rank.meet(&case.group);
        if rank.rank == 0 {
            let (mut plugin, staged) = rank.prepare(&case);
            staged.enqueue(&mut plugin, rank.stream()).unwrap();
            drop(plugin);
            rank.forget_world();
        }
        rank.barrier();
        if rank.rank == 1 {
            rank.attempt(&case).unwrap();
            assert_fails(rank.attempt(&case), &["call 2", "rank 0 has left"]);
        }
    });
}

tests!(a_call_that_cuda_refuses_fails_the_group: peer, shm, nccl);
fn a_call_that_cuda_refuses_fails_the_group(transport: Transport) {
    let case = Case::sum(1000, &[0, 1]);
    Job::new(transport, 2).in_processes().run(|rank| {
        rank.meet(&case.group);
        if rank.rank == 0 {
            let (mut plugin, staged) = rank.prepare(&case);
            let refusal = without_default_stream(|| staged.enqueue(&mut plugin, Stream::DEFAULT));
            assert_fails(refusal, &["CAPTURE_IMPLICIT"]);
        }
        rank.barrier();
        if rank.rank == 1 {
            assert_fails(rank.attempt(&case), &["rank 0 has failed", "CAPTURE_IMPLICIT"]);
        }
    });
}

tests!(a_set_up_that_fails_beside_a_blocking_capture_names_the_remedy: nccl);
fn a_set_up_that_fails_beside_a_blocking_capture_names_the_remedy(transport: Transport) {
    Job::new(transport, 1).in_processes().run(|rank| {
        // One GPU has no NVSwitch, so NCCL gets another reason to fail.
        // SAFETY: NCCL is not loaded yet, and no other thread reads the environment.
        unsafe { std::env::set_var("NCCL_NET", "none-such") };
        let meet = |rank: &Rank| rank.world.channel(&key(0, 1), rank.stream()).map(drop);
        let plain = meet(rank).unwrap_err().to_string();
        assert!(!plain.contains("cudaStreamNonBlocking"), "{plain}");
        rank.renew();
        let failure = without_default_stream(|| meet(rank));
        assert_fails(failure, &["setting up NCCL", "cudaStreamNonBlocking"]);
    });
}

tests!(a_refused_gemm_fails_the_group_and_ends_its_replays: peer, shm, nccl);
fn a_refused_gemm_fails_the_group_and_ends_its_replays(transport: Transport) {
    let mut job = Job::new(transport, 2);
    job.settings.timeout = 2 * LIMIT;
    let case = Case::sum(1000, &[0, 1]);
    job.run(|rank| {
        // The input that is at an odd address.
        for (operand_type, input, refusal) in
            [(Bf16, 0, "cannot use a at"), (Fp8, 2, "cannot use a scale at")]
        {
            rank.renew();
            if transport == Transport::Nccl {
                // There a channel's first GEMM waits for all ranks, to open the window.
                Gemm::new(false, (Bf16, Bf16), [1, 16, 16], &case.group).check(rank, true);
            }
            let (mut replay, _plugin) = Replay::capture(rank, &case);
            if rank.rank == 0 {
                let gemm = Gemm::new(false, (operand_type, Bf16), [1, 16, 16], &case.group);
                let (mut plugin, mut staged) = gemm.stage(rank);
                staged.inputs[input] = rank.arena.place(staged.inputs[input].desc, None, 1);
                assert_fails(staged.enqueue(&mut plugin, rank.stream()), &[refusal]);
                let (staged, start) = (replay.start(rank), Instant::now());
                assert_fails(rank.finish(), &[refusal]);
                assert!(start.elapsed() < LIMIT, "the replay waited for the timeout");
                rank.verify_poisoned(&staged).unwrap();
            }
            rank.barrier();
            if rank.rank == 1 {
                // Had the replay sent its data, this call would take that for the refused one's.
                assert_fails(rank.attempt(&case), &["rank 0 has failed"]);
                let staged = replay.start(rank);
                assert_fails(rank.finish(), &["rank 0 has failed"]);
                rank.verify_poisoned(&staged).unwrap();
            }
            rank.barrier();
        }
    });
}

tests!(an_abort_ends_a_wait_and_tells_the_others_why: host, peer, shm, nccl);
fn an_abort_ends_a_wait_and_tells_the_others_why(transport: Transport) {
    let (case, mut job) = (Case::sum(1000, &[0, 1]), Job::new(transport, 2));
    job.settings.timeout = 2 * LIMIT;
    job.run(|rank| {
        for has_met in [true, false] {
            rank.renew();
            if has_met {
                rank.meet(&case.group);
            }
            if rank.rank == 0 {
                let (world, start) = (rank.world.clone(), Instant::now());
                let watchdog = thread::spawn(move || {
                    thread::sleep(Duration::from_millis(200));
                    world.abort(&mdtrt_comm::Error::group_failed("enough"));
                });
                (0..2).for_each(|_| assert_fails(rank.attempt(&case), &["enough"]));
                assert!(start.elapsed() < LIMIT);
                watchdog.join().unwrap();
                assert_fails(rank.world.check(), &["enough"]);
            }
            rank.barrier();
            if rank.rank == 1 && has_met {
                // What rank 0 sent before it gave up may complete one call.
                let failure = rank.attempt(&case).and_then(|()| rank.attempt(&case));
                assert_fails(failure, &["rank 0 has failed: enough"]);
            }
        }
    });
}
