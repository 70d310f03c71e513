//! A group that fails while a GEMM's thread is held up. By then its communicator may be aborted,
//! so the thread must not go on to NCCL.

use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use mdtrt_comm::DataType::Bf16;
use mdtrt_comm::World;
use nix::libc::{dl_iterate_phdr, dl_phdr_info};

use crate::channels::{LIMIT, assert_fails};
use crate::gemm::Gemm;
use crate::job::{Job, Transport, tests};
use crate::process::role;

fn nccl_log() -> PathBuf {
    env::temp_dir().join(format!("nccl-calls-{}", std::process::id()))
}

fn nccl_calls() -> usize {
    fs::read_to_string(nccl_log()).unwrap().matches("AllReduce: opCount").count()
}

/// Waits for the world to fail, and returns how many calls NCCL has had by then.
fn stall(world: &World) -> usize {
    let start = Instant::now();
    while world.check().is_ok() && start.elapsed() < LIMIT {
        thread::sleep(Duration::from_millis(10));
    }
    nccl_calls()
}

/// Runs `work` while no library can be loaded.
fn without_loader(mut work: impl FnMut()) {
    extern "C" fn once(_: *mut dl_phdr_info, _: usize, work: *mut c_void) -> c_int {
        // SAFETY: this is the pointer given below.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() };
        1
    }
    let mut work: &mut dyn FnMut() = &mut work;
    // SAFETY: `work` outlives the call.
    unsafe { dl_iterate_phdr(Some(once), (&raw mut work).cast()) };
}

/// Stalls the thread that announces the window, whose next step is the GEMM.
struct SlowLog(World, Mutex<Option<usize>>);

impl log::Log for SlowLog {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        if record.args().to_string().contains("GEMMs are summed") {
            *self.1.lock().unwrap() = Some(stall(&self.0));
        }
    }

    fn flush(&self) {}
}

/// `run` gets a GEMM to call, and returns what its `stall` did.
fn check(transport: Transport, run: fn(&World, &mut dyn FnMut()) -> usize) {
    if role().is_some() {
        // SAFETY: a copy runs this test alone, and has started neither CUDA nor a world.
        unsafe {
            env::set_var("NCCL_DEBUG", "INFO");
            env::set_var("NCCL_DEBUG_SUBSYS", "COLL");
            env::set_var("NCCL_DEBUG_FILE", nccl_log());
        }
    }
    let mut job = Job::new(transport, 2);
    // Long enough to load cuBLASLt from a cold disk.
    job.settings.timeout = LIMIT / 2;
    job.in_processes().run(|rank| {
        rank.meet(&[0, 1]);
        let (mut plugin, staged) = Gemm::new(false, (Bf16, Bf16), [8, 32, 48], &[0, 1]).stage(rank);
        let mut gemm = || assert_fails(staged.enqueue(&mut plugin, rank.stream()), &["timed out"]);
        let calls = [run(&rank.world, &mut gemm), nccl_calls()];
        fs::remove_file(nccl_log()).unwrap();
        assert!(calls[0] > 0, "NCCL's log does not show the calls of its set-up");
        assert_eq!(calls[0], calls[1], "NCCL was called after the group had failed");
    });
}

tests!(a_failure_while_cublaslt_loads_keeps_the_call_from_nccl: nccl);
fn a_failure_while_cublaslt_loads_keeps_the_call_from_nccl(transport: Transport) {
    check(transport, |world, gemm| {
        let (held, is_held) = mpsc::channel();
        let mut calls = 0;
        thread::scope(|scope| {
            scope.spawn(|| {
                without_loader(|| {
                    held.send(()).unwrap();
                    calls = stall(world);
                });
            });
            is_held.recv().unwrap();
            gemm();
        });
        calls
    });
}

tests!(a_failure_while_the_gemm_is_queued_keeps_the_call_from_nccl: nccl);
fn a_failure_while_the_gemm_is_queued_keeps_the_call_from_nccl(transport: Transport) {
    check(transport, |world, gemm| {
        let slow = Box::leak(Box::new(SlowLog(world.clone(), Mutex::default())));
        log::set_logger(slow).unwrap();
        log::set_max_level(log::LevelFilter::Info);
        gemm();
        slow.1.lock().unwrap().expect("the window is announced")
    });
}
