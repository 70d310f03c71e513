//! Where a GEMM's result is summed: in the output, or in NCCL's window.

use std::thread::sleep;
use std::time::Duration;

use log::Level;
use mdtrt_comm::DataType::Bf16;

use super::Gemm;
use crate::cuda::{Graph, new_stream, trace};
use crate::job::{Job, Transport, nccl_shares_gpus, note, tests};
use crate::logs::Log;
use crate::rank::Rank;

/// Traces both plugins, the first of them as the channel's first call, and counts their copies.
fn check_copies(rank: &mut Rank, has_window: bool) {
    for is_norm in [true, false] {
        let gemm = Gemm::new(is_norm, (Bf16, Bf16), [1024, 512, 1024], &[0, 1]);
        let ((mut plugin, staged), stream) = (gemm.stage(rank), rank.stream());
        // A capture forbids the staging of ranks that are threads.
        rank.barrier();
        let work = trace(stream, || staged.enqueue(&mut plugin, stream).unwrap());
        rank.barrier();
        if rank.rank == 0 {
            note(format_args!("{}: {work:?}", plugin.operation().name()));
        }
        let marks: &[_] = match rank.transport() {
            Transport::Nccl => &["nccl"],
            _ => &["_shot", "pieces"],
        };
        let work = Vec::from_iter(work.into_iter().filter(|name| !name.ends_with("_guard")));
        let is_sum = |name: &String| marks.iter().any(|mark| name.contains(mark));
        let sum = work.iter().rposition(is_sum).expect("a collective");
        assert!(!is_sum(&work[0]), "a GEMM comes first: {work:?}");
        assert!(!work[..sum].iter().any(|name| name == "copy" || name == "memcpy"), "{work:?}");
        let is_symmetric = |name: &String| name.contains("Symk") && name.contains("AllReduce");
        assert_eq!(work.iter().any(is_symmetric), has_window, "{work:?}");
        // Only a sum that lies in the window has to be brought to the output.
        let expected: &[&str] = if has_window && !is_norm { &["copy"] } else { &[] };
        let later = work[sum + 1..].iter().filter(|name| !name.contains("_norm_"));
        assert!(later.eq(expected), "{work:?}");
        drop(plugin);
        gemm.check(rank, false);
    }
}

tests!(nothing_is_copied_between_gemm_and_sum: peer, shm, nccl);
fn nothing_is_copied_between_gemm_and_sum(transport: Transport) {
    // NCCL has no symmetric sum for processes that it takes for separate machines.
    let has_window = transport == Transport::Nccl && nccl_shares_gpus();
    let job = Job { has_processes: !has_window, ..Job::new(transport, 2) };
    job.run_alone(|rank| check_copies(rank, has_window));
}

tests!(all_ranks_do_without_a_window_if_one_must: nccl);
fn all_ranks_do_without_a_window_if_one_must(transport: Transport) {
    Job::new(transport, 2).in_processes().run(|rank| {
        // Without symmetric windows, NCCL gives a handle only where it registers locally.
        // SAFETY: NCCL is not loaded yet, and no other thread reads the environment.
        unsafe {
            std::env::set_var("NCCL_WIN_ENABLE", "0");
            std::env::set_var("NCCL_LOCAL_REGISTER", if rank.rank == 1 { "0" } else { "1" });
        }
        let log = Log::start_verbose();
        check_copies(rank, false);
        assert_eq!(log.count(Level::Info, &["summed in an ordinary buffer"]), 1);
    });
}

tests!(a_late_thread_joins_the_windows_set_up: nccl);
fn a_late_thread_joins_the_windows_set_up(transport: Transport) {
    // As a process gets more streams, making about every 43rd waits for the context's kernels. The
    // set-up must make none, since the early ranks' kernels are waiting by then.
    Job::new(transport, 4).run_alone(|rank| {
        let gemm = Gemm::new(true, (Bf16, Bf16), [1024, 32, 1024], &rank.everyone());
        for _ in 0..15 {
            rank.renew();
            rank.meet(&rank.everyone());
            if rank.rank > 0 {
                new_stream();
            }
            let ((mut plugin, staged), stream) = (gemm.stage(rank), rank.stream());
            rank.barrier();
            sleep(Duration::from_millis(30) * rank.rank);
            Graph::capture(stream, || staged.enqueue(&mut plugin, stream).unwrap());
            rank.barrier();
            gemm.check(rank, true);
        }
    });
}
