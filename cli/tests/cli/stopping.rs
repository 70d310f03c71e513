use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::support::{Folder, Outcome, PROGRAM};

/// Starts a grandchild that leaves its rank's session and ignores signals, and says who is who.
const FAMILY: &str =
    "setsid sh -c \"trap '' TERM INT HUP; echo $PPID $$ \\$\\$; exec sleep 100\" &";

/// Says who is who as [`FAMILY`] does, and waits with no lasting child.
const ALONE: &str = "echo $PPID $$ $$; for _ in $(seq 5000); do sleep 0.02; done";

/// A job whose two ranks have said who is who.
struct Job {
    front: Child,
    supervisor: Pid,
    ranks: Vec<Pid>,
    grandchildren: Vec<Pid>,
    started: Instant,
}

impl Job {
    fn start(mut command: Command) -> Self {
        command.process_group(0).stdout(Stdio::piped()).stderr(Stdio::piped());
        let (started, mut front) = (Instant::now(), command.spawn().unwrap());
        let lines = BufReader::new(front.stdout.as_mut().unwrap()).lines().take(2);
        let mut lines: Vec<_> = lines.map(Result::unwrap).collect();
        lines.sort();
        let column = |index| {
            let pid = |line: &String| line.split(' ').nth(index).unwrap().parse().unwrap();
            lines.iter().map(pid).map(Pid::from_raw).collect::<Vec<_>>()
        };
        Self {
            front,
            supervisor: column(2)[0],
            ranks: column(3),
            grandchildren: column(4),
            started,
        }
    }

    /// Each rank runs `first`, and then waits.
    fn of(folder: &Folder, first: &str) -> Self {
        Self::start(folder.run("-n 2", &format!("{first}\n{FAMILY} wait")))
    }

    fn front(&self) -> Pid {
        Pid::from_raw(self.front.id() as i32)
    }

    /// Checks that every process ends long before it would by itself.
    fn end(self) -> Outcome {
        for &pid in [self.supervisor].iter().chain(&self.ranks).chain(&self.grandchildren) {
            wait_for_state(pid, |state| state == 'Z');
        }
        let outcome = self.front.wait_with_output().unwrap().into();
        assert!(self.started.elapsed() < Duration::from_secs(90));
        outcome
    }
}

/// A process that is gone counts as a zombie, `Z`.
fn wait_for_state(pid: Pid, is_wanted: impl Fn(char) -> bool) {
    let deadline = Instant::now() + Duration::from_secs(40);
    loop {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        if is_wanted(stat.rsplit(") ").next().unwrap().chars().next().unwrap_or('Z')) {
            return;
        }
        assert!(Instant::now() < deadline, "still waiting for {stat}");
        sleep(Duration::from_millis(10));
    }
}

#[test]
fn the_first_failure_sets_the_status_and_stops_the_rest() {
    let folder = Folder::new();
    let job = Job::of(&folder, "trap 'exit 7' USR1; trap 'echo stopped >&2; exit 1' TERM");
    kill(job.ranks[1], Signal::SIGUSR1).unwrap();
    let expected = "[rank 0] stopped\nmdtrt: rank 1 failed first: it exited with status 7\n";
    job.end().assert_failed(7, expected);
}

#[test]
fn the_rest_have_a_second_to_print_their_own_errors() {
    let (folder, start) = (Folder::new(), Instant::now());
    let outcome = Outcome::of(&mut folder.run("-n 2", "test {rank} = 0 && exec sleep 100"));
    outcome.assert_failed(1, "rank 1 failed first");
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn a_killed_rank_is_named_with_its_signal() {
    let folder = Folder::new();
    for (number, name) in [(9, "SIGKILL"), (40, "real-time")] {
        let mut command = folder.run("-n 3", &format!("test {{rank}} != 2 || kill -{number} $$"));
        let expected = format!("rank 2 failed first: it was killed by signal {number} ({name})");
        Outcome::of(&mut command).assert_failed(128 + number, &expected);
    }
}

#[test]
fn a_rank_that_ends_well_stops_nobody() {
    let outcome = Outcome::of(&mut Folder::new().run("-n 2", "sleep $(({rank} * 2)); echo done"));
    assert_eq!(outcome.lines(), ["[rank 0] done", "[rank 1] done"]);
}

#[test]
fn a_job_that_ends_well_leaves_nothing() {
    let folder = Folder::new();
    let job = Job::of(&folder, "trap 'exit 0' USR1");
    job.ranks.iter().for_each(|&rank| kill(rank, Signal::SIGUSR1).unwrap());
    assert_eq!(job.end().status, Some(0));
}

#[test]
fn ctrl_c_reaches_each_rank() {
    let folder = Folder::new();
    let job = Job::of(&folder, "trap 'echo caught >&2; exit 0' INT");
    killpg(job.front(), Signal::SIGINT).unwrap();
    let outcome = job.end();
    outcome.assert_failed(130, "the job was stopped by signal 2 (SIGINT)");
    assert_eq!(outcome.stderr.matches("caught").count(), 2);
}

#[test]
fn ctrl_c_comes_once_despite_orphans_and_a_second_kills_at_once() {
    let script =
        "for _ in $(seq 50); do (sleep 100 &); done; trap 'echo caught >&2; : > {rank}' INT
                  sleep 100 & echo $PPID $$ $!; until wait; do :; done";
    let is_prompt = |_| {
        let folder = Folder::new();
        let (job, start) = (Job::start(folder.run("-n 2", script)), Instant::now());
        killpg(job.front(), Signal::SIGINT).unwrap();
        let is_early = || start.elapsed() < Duration::from_secs(3);
        while is_early() && !["0", "1"].iter().all(|rank| folder.path(rank).exists()) {
            sleep(Duration::from_millis(10));
        }
        killpg(job.front(), Signal::SIGINT).unwrap();
        let stderr = job.end().stderr;
        assert!(stderr.matches("caught").count() <= 2, "{stderr}");
        is_early()
    };
    // The first alone kills after three seconds, which a busy machine may take anyway.
    assert!((0..3).any(is_prompt));
}

/// A script's background job starts with Ctrl-C ignored.
#[test]
fn ranks_do_not_inherit_an_ignored_ctrl_c() {
    let folder = Folder::new();
    let mut command = folder.command("sh", "-c");
    command.args([r#"trap '' INT; exec "$0" run -n 1 sh -c 'kill -INT $$'"#, PROGRAM]);
    Outcome::of(&mut command).assert_failed(130, "killed by signal 2");
}

#[test]
fn a_reader_that_is_stuck_does_not_keep_a_stopped_job_alive() {
    let folder = Folder::new();
    let script = format!("trap 'head -c 200000 /dev/zero; exit 0' USR1; {ALONE}");
    for (signal, status) in [(Signal::SIGTERM, Some(128 + 15)), (Signal::SIGKILL, None)] {
        let job = Job::start(folder.run("-n 2", &script));
        for &rank in &job.ranks {
            kill(rank, Signal::SIGUSR1).unwrap();
        }
        // Once they are reaped, only their output is left to wait for.
        while job.ranks.iter().any(|&rank| kill(rank, None).is_ok()) {
            assert!(job.started.elapsed() < Duration::from_secs(40), "the ranks are not reaped");
            sleep(Duration::from_millis(10));
        }
        kill(job.front(), signal).unwrap();
        assert_eq!(job.end().status, status);
    }
}

#[test]
fn ctrl_z_pauses_the_ranks() {
    let folder = Folder::new();
    let job = Job::of(&folder, "");
    for (signal, paused) in [(Signal::SIGTSTP, true), (Signal::SIGCONT, false)] {
        killpg(job.front(), signal).unwrap();
        for &pid in job.ranks.iter().chain([&job.front()]) {
            wait_for_state(pid, |state| (state == 'T') == paused);
        }
    }
    kill(job.front(), Signal::SIGKILL).unwrap();
    job.end();
}

#[test]
fn nohup_keeps_a_job_alive() {
    let folder = Folder::new();
    let mut command = folder.command("nohup", PROGRAM);
    command.args(["run", "-n2", "sh", "-c", &format!("{FAMILY} wait")]).stdin(Stdio::null());
    let job = Job::start(command);
    kill(job.front(), Signal::SIGHUP).unwrap();
    kill(job.front(), Signal::SIGTERM).unwrap();
    job.end().assert_failed(128 + 15, "SIGTERM");
}

#[test]
fn a_killed_launcher_leaves_nothing() {
    let folder = Folder::new();
    let job = Job::of(&folder, "trap '' TERM");
    killpg(job.front(), Signal::SIGKILL).unwrap();
    assert_eq!(job.end().status, None);

    let job = Job::of(&folder, "trap '' TERM");
    kill(job.supervisor, Signal::SIGKILL).unwrap();
    job.end().assert_failed(1, "supervisor was killed by SIGKILL");
}

#[test]
fn a_child_from_before_the_launchers_exec_is_no_part_of_the_job() {
    let folder = Folder::new();
    let script = r#"sleep 100 > /dev/null 2>&1 & echo $! > other; exec "$0" run -n 2 sh -c "$1""#;
    let mut command = folder.command("sh", "-c");
    command.args([script, PROGRAM, ALONE]);
    let job = Job::start(command);
    kill(job.supervisor, Signal::SIGKILL).unwrap();
    job.end().assert_failed(1, "supervisor was killed");
    let other = fs::read_to_string(folder.path("other")).unwrap().trim().parse().unwrap();
    kill(Pid::from_raw(other), Signal::SIGKILL).expect("it was spared");
}

#[test]
fn the_ranks_end_even_if_both_of_the_launchers_processes_are_killed() {
    let folder = Folder::new();
    let job = Job::start(folder.run("-n 2", "echo $PPID $$ $$; exec sleep 100"));
    // Stopped first, so that neither cleans up after the other.
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        for pid in [job.supervisor, job.front()] {
            kill(pid, signal).unwrap();
            wait_for_state(pid, |state| matches!(state, 'T' | 'Z'));
        }
    }
    assert_eq!(job.end().status, None);
}
