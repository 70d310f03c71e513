//! What the library holds, and that it lets go.

use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use mdtrt_comm::DataType::Bf16;
use nix::libc;
use nix::unistd::{Uid, setuid};

use crate::case::Case;
use crate::channels::{LIMIT, each_rank, take_part, world_at};
use crate::cuda;
use crate::gemm::Gemm;
use crate::graphs::Replay;
use crate::job::{Job, Transport, tests};
use crate::meeting::all_rendezvous;
use crate::process::{as_copy, pass, role};

/// This process's NCCL communicators, open or closed, that are not freed yet.
fn communicators() -> usize {
    let name = |task: fs::DirEntry| fs::read_to_string(task.path().join("comm")).ok();
    let names = fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(name);
    names.filter(|name| name == "mdtrt-nccl\n").count()
}

fn wait_until_nccl_has_freed() {
    let start = Instant::now();
    while communicators() > 0 {
        assert!(start.elapsed() < 2 * LIMIT, "a communicator is never freed");
        thread::sleep(Duration::from_millis(10));
    }
}

/// How many times this process has mapped the host memory of `shm`.
fn host_mappings() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().matches("/memfd:mdtrt").count()
}

/// Descriptors, threads, bytes of heap, bytes of GPU memory, and mappings of host memory.
fn usage(transport: Transport) -> [usize; 5] {
    if transport == Transport::Nccl {
        wait_until_nccl_has_freed();
    }
    let count = |folder| fs::read_dir(format!("/proc/self/{folder}")).unwrap().count();
    let gpu = (transport != Transport::Host).then(|| {
        cuda::enter(0);
        cuda::used_memory()
    });
    // SAFETY: this only reads the allocator's totals.
    let heap = unsafe { libc::mallinfo2() };
    [count("fd"), count("task"), heap.uordblks + heap.hblkhd, gpu.unwrap_or(0), host_mappings()]
}

/// Runs `work` in a process that does nothing else.
pub fn alone(work: impl FnOnce()) {
    if role().is_none() {
        Job::start("alone", 0).assert_passes();
    }
    as_copy(|_| work());
}

/// Runs `cycle` with each number below `count`. The first tenth fills every cache.
pub fn assert_no_leak(transport: Transport, count: usize, mut cycle: impl FnMut(usize)) {
    (0..count / 10).for_each(&mut cycle);
    let before = usage(transport);
    (count / 10..count).for_each(&mut cycle);
    // The driver has pools, and what a graph held is freed at the next meeting. A leak in every
    // cycle is well above either.
    let slack = match transport {
        Transport::Host => [0, 0, 64 << 10, 0, 0],
        _ => [12, 4, 4 << 20, 96 << 20, 12],
    };
    let has_leaked = |after: [usize; 5]| (0..5).any(|it| after[it] > before[it] + slack[it]);
    // A thread stays listed for a moment after it has been joined.
    let start = Instant::now();
    while has_leaked(usage(transport)) && start.elapsed() < LIMIT / 5 {
        thread::sleep(Duration::from_millis(10));
    }
    let after = usage(transport);
    assert!(
        !has_leaked(after),
        "descriptors, threads, heap, GPU, mappings: {before:?} became {after:?}"
    );
}

tests!(two_hundred_cycles_leak_nothing: host, peer, shm);
fn two_hundred_cycles_leak_nothing(transport: Transport) {
    let cycle = |number: usize| {
        if transport == Transport::Host {
            let (all_rendezvous, _directory) = all_rendezvous();
            each_rank(3, |rank| {
                take_part(&world_at(&all_rendezvous[number % 2], rank, 3), rank, 3)
            });
        } else {
            let case = Case::sum(100, &[0, 1]);
            Job::new(transport, 2).run(|rank| Replay::capture(rank, &case).0.check(rank));
        }
    };
    alone(|| assert_no_leak(transport, 200, cycle));
}

tests!(two_hundred_communicators_leak_nothing: nccl);
fn two_hundred_communicators_leak_nothing(transport: Transport) {
    let gemm = Gemm::new(false, (Bf16, Bf16), [8, 32, 48], &[0, 1]);
    // Threads would wait half a second for each to be freed.
    Job::new(transport, 2).in_processes().run(|rank| {
        assert_no_leak(transport, 200, |_| {
            rank.meet(&gemm.case.group);
            gemm.check(rank, false);
            rank.renew();
        });
    });
}

tests!(threads_meet_only_once_closed_communicators_are_freed: nccl);
fn threads_meet_only_once_closed_communicators_are_freed(transport: Transport) {
    let job = Job::new(transport, 2);
    job.run(|rank| {
        let counts = [(); 3].map(|()| {
            rank.renew();
            rank.meet(&[0, 1]);
            rank.check(&Case::sum(100, &[0, 1]));
            communicators()
        });
        // Processes need not wait.
        assert!(job.has_processes || counts[2] <= counts[0], "{counts:?}");
    });
}

tests!(memory_is_bounded_and_does_not_grow_with_layers: peer, shm);
fn memory_is_bounded_and_does_not_grow_with_layers(transport: Transport) {
    Job::new(transport, 2).run(|rank| {
        // The kernels are loaded once for all channels.
        rank.meet(&[rank.rank]);
        let idle = cuda::used_memory();
        rank.barrier();
        rank.meet(&[0, 1]);
        rank.check(&Case::norm(1, 1024, &[0, 1]));
        let met = cuda::used_memory();
        assert!(met.saturating_sub(idle) <= 2 * (128 << 20), "{idle} bytes became {met}");
        let mut layers = Vec::new();
        for tag in 1..=160 {
            let case = Case { tag, ..Case::norm(tag as usize, 1024, &[0, 1]) };
            let (mut plugin, staged) = rank.prepare(&case);
            staged.enqueue(&mut plugin, rank.stream()).and(rank.finish()).unwrap();
            layers.push(plugin);
        }
        rank.barrier();
        assert!(cuda::used_memory() <= met, "{met} bytes became {}", cuda::used_memory());
    });
}

tests!(host_memory_has_no_name_and_goes_with_its_channel: shm);
fn host_memory_has_no_name_and_goes_with_its_channel(transport: Transport) {
    let named = || fs::read_to_string("/proc/self/maps").unwrap().matches("/dev/shm/").count();
    Job::new(transport, 2).in_processes().run(|rank| {
        // It needs no privilege and no allowance of locked memory.
        // SAFETY: this reads one struct.
        unsafe {
            libc::setrlimit(libc::RLIMIT_MEMLOCK, &libc::rlimit { rlim_cur: 0, rlim_max: 0 })
        };
        if Uid::effective().is_root() {
            setuid(Uid::from_raw(65534)).unwrap();
        }
        let before = named();
        rank.meet(&[0, 1]);
        rank.check(&Case::sum(100_000, &[0, 1]));
        assert_eq!((host_mappings(), named()), (2, before));
        rank.renew();
        assert_eq!(host_mappings(), 0);
    });
}

tests!(a_process_exits_cleanly_with_everything_alive: host, peer, shm, nccl);
fn a_process_exits_cleanly_with_everything_alive(transport: Transport) {
    let case = Case::sum(1000, &[0, 1]);
    Job::new(transport, 2).in_processes().run(|rank| {
        rank.meet(&case.group);
        rank.check(&case);
        mem::forget(rank.world.clone());
        if transport != Transport::Host {
            let (mut replay, plugin) = Replay::capture(rank, &case);
            replay.check(rank);
            mem::forget((replay, plugin));
        }
    });
}

tests!(a_process_exits_cleanly_while_and_after_nccl_frees: nccl);
fn a_process_exits_cleanly_while_and_after_nccl_frees(transport: Transport) {
    /// When the library starts to free a communicator that is closed.
    const LINGER: Duration = Duration::from_secs(3);
    Job::new(transport, 4).in_processes().run(|rank| {
        let group = rank.everyone();
        rank.meet(&group);
        Gemm::new(false, (Bf16, Bf16), [8, 32, 48], &group).check(rank, true);
        // The driver lets go of a graph's resources on a thread of its own.
        thread::sleep(Duration::from_millis(200));
        rank.renew();
        thread::sleep(LINGER * 5 / 6);
        assert!(communicators() > 0, "a process that exits at once would have waited for NCCL");
        thread::sleep(LINGER / 6 + Duration::from_millis(30) * rank.rank.pow(2));
        if rank.rank == 3 {
            wait_until_nccl_has_freed();
        }
        pass();
    });
}
