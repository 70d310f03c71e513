//! Real processes: copies of this program that run the current test alone.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use mdtrt_comm::settings;
use nix::sys::signal::{Signal, raise};

use crate::channels::LIMIT;

/// Set in a copy, to what it should do.
const ROLE: &str = "MDTRT_TEST_ROLE";

/// A copy, which is killed when dropped.
pub struct Process(Child);

/// Runs the current test again, as the last arguments of `wrapper`.
pub fn copy(wrapper: &[&str], role: &str) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).arg(env::current_exe().unwrap());
    command.args([
        thread::current().name().unwrap(),
        "--exact",
        "--include-ignored",
        "--nocapture",
    ]);
    command.env(ROLE, role).stdout(Stdio::piped());
    command
}

pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// In a copy, does `work` and returns true.
pub fn as_copy(work: impl FnOnce(&str)) -> bool {
    role().map(|role| work(&role)).inspect(|()| println!("passed")).is_some()
}

/// Ends a copy, with all that it holds still alive.
pub fn pass() -> ! {
    assert!(role().is_some(), "only a copy may exit, or the other tests would never run");
    println!("passed");
    std::process::exit(0)
}

pub fn die() {
    raise(Signal::SIGKILL).unwrap();
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn rank(rendezvous: &str, rank: u32, size: u32) -> Self {
        let mut command = copy(&[], "rank");
        command.env(settings::RANK, rank.to_string()).env(settings::WORLD_SIZE, size.to_string());
        Self::start(command.env(settings::RENDEZVOUS, rendezvous).env(settings::SECRET, "secret"))
    }

    pub fn wait_for(&mut self, word: &str) {
        let mut lines = BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with(word)), "the copy never said {word}");
    }

    pub fn assert_passes(mut self) {
        self.wait_for("passed");
        let start = Instant::now();
        while self.0.try_wait().unwrap().is_none() {
            assert!(start.elapsed() < LIMIT, "the copy does not exit");
            thread::sleep(Duration::from_millis(1));
        }
        let status = self.0.wait().unwrap();
        assert!(status.success(), "the copy passed, and then ended with {status}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}
