//! Runs one scenario on any transport, with ranks as threads or as processes.

use std::cell::Cell;
use std::fmt::Display;
use std::io::Write;
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use mdtrt_comm::{MemoryKind, Settings, TransportChoice};

use crate::channels::{LIMIT, each_rank, unique_name};
use crate::cuda;
use crate::process::{Process, copy, die, pass, role};
use crate::rank::Rank;
use crate::resources::alone;

/// Makes a test of the function `scenario` for each transport, named as in `scenario::peer`.
macro_rules! tests {
    ($scenario:ident: $($transport:ident),+) => {
        mod $scenario {
            $(crate::job::tests!(@ $transport $scenario);)+
        }
    };
    (@ host $scenario:ident) => {
        #[test]
        fn host() {
            crate::job::Transport::Host.test(super::$scenario);
        }
    };
    (@ $transport:ident $scenario:ident) => {
        #[test]
        #[ignore = "needs a GPU"]
        fn $transport() {
            crate::job::Transport::named(stringify!($transport)).test(super::$scenario);
        }
    };
}
pub(crate) use tests;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Host,
    Peer,
    Shm,
    Nccl,
}

impl Transport {
    pub fn name(self) -> &'static str {
        ["host", "peer", "shm", "nccl"][self as usize]
    }

    pub fn named(name: &str) -> Self {
        let all = [Self::Host, Self::Peer, Self::Shm, Self::Nccl];
        all.into_iter().find(|it| it.name() == name).unwrap()
    }

    /// Whether mdtrt's own kernels move the data.
    pub fn has_kernels(self) -> bool {
        matches!(self, Self::Peer | Self::Shm)
    }

    /// The value for the host, for mdtrt's kernels or for NCCL.
    pub fn pick<T: Copy>(self, [host, kernels, nccl]: [T; 3]) -> T {
        [host, kernels, kernels, nccl][self as usize]
    }

    pub fn memory(self) -> MemoryKind {
        if self == Self::Host { MemoryKind::Host } else { MemoryKind::Gpu }
    }

    /// Runs `scenario`, with the GPUs to itself if it needs them.
    pub fn test(self, scenario: fn(Self)) {
        static GPUS: Mutex<()> = Mutex::new(());
        if self == Self::Host || role().is_some() {
            return scenario(self);
        }
        assert!(cuda::gpu_count() > 0, "this test needs a GPU");
        let (_gpus, start) = (GPUS.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        let (_running, ended) = mpsc::channel::<()>();
        let name = thread::current().name().unwrap().to_owned();
        thread::spawn(move || {
            // Ten times what the longest test takes.
            if ended.recv_timeout(Duration::from_secs(700)) == Err(mpsc::RecvTimeoutError::Timeout)
            {
                note(format_args!("{name} hangs, and holds the GPU"));
                die();
            }
        });
        scenario(self);
        note(format_args!("took {:.1?}", start.elapsed()));
    }
}

pub fn nccl_shares_gpus() -> bool {
    std::env::var("NCCL_MULTI_RANK_GPU_ENABLE").is_ok_and(|it| it == "1")
}

/// Prints even when the test passes.
pub fn note(text: impl Display) {
    let line = format!("{}: {text}\n", thread::current().name().unwrap_or("note"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

#[derive(Clone)]
pub struct Job {
    pub transport: Transport,
    pub size: u32,
    pub settings: Settings,
    pub has_processes: bool,
}

impl Job {
    /// Ranks are threads, except on an NCCL that refuses two ranks of one machine on one GPU.
    pub fn new(transport: Transport, size: u32) -> Self {
        let (choice, timeout) = match transport {
            Transport::Host => (TransportChoice::Auto, LIMIT),
            Transport::Peer => (TransportChoice::Peer, Duration::from_secs(3)),
            Transport::Shm => (TransportChoice::Shm, Duration::from_secs(3)),
            Transport::Nccl => (TransportChoice::Nccl, LIMIT),
        };
        let settings = Settings {
            timeout,
            connect_timeout: 2 * LIMIT,
            transport: choice,
            oneshot_bytes: None,
            ..Settings::from_env().unwrap()
        };
        let has_processes = transport == Transport::Nccl && !nccl_shares_gpus();
        Self { transport, size, settings, has_processes }
    }

    pub fn in_processes(self) -> Self {
        Self { has_processes: true, ..self }
    }

    /// Runs `work` on every rank. A copy runs the test up to its own job, so keep the rest in here.
    pub fn run(&self, work: impl Fn(&mut Rank) + Sync) {
        thread_local!(static JOBS: Cell<u32> = const { Cell::new(0) });
        let number = JOBS.replace(JOBS.get() + 1).to_string();
        let take_part = |rendezvous: &str, rank| {
            let mut rank = Rank::new(self, rendezvous, rank);
            work(&mut rank);
            rank.end();
        };
        let rendezvous = unique_name();
        let role = role().unwrap_or_default();
        if let ["job", job, rendezvous, rank] = role.split(' ').collect::<Vec<_>>()[..] {
            if job == number {
                take_part(rendezvous, rank.parse().unwrap());
                pass();
            }
        } else if self.has_processes {
            let start = |rank| Self::start(&format!("job {number} {rendezvous} {rank}"), rank);
            let processes: Vec<_> = (0..self.size).map(start).collect();
            processes.into_iter().for_each(Process::assert_passes);
        } else {
            each_rank(self.size, |rank| take_part(&rendezvous, rank));
        }
    }

    /// The same in no process that an earlier test has used. Freeing that one's communicators would
    /// spoil a capture in the global mode.
    pub fn run_alone(&self, work: impl Fn(&mut Rank) + Sync) {
        if self.has_processes { self.run(work) } else { alone(|| self.run(work)) }
    }

    /// A copy that NCCL takes for a machine of its own.
    pub fn start(role: &str, rank: u32) -> Process {
        let mut command = copy(&[], role);
        command.env("NCCL_HOSTID", format!("rank-{rank}")).env("NCCL_SOCKET_IFNAME", "lo");
        Process::start(command.env("NCCL_IB_DISABLE", "1"))
    }
}
