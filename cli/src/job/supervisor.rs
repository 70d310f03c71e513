//! Starts the ranks, waits for them, and stops them all when one fails.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getpid, getppid};

use super::{output, process_tree};
use crate::report;

/// From the first failure, or the last rank's end, to SIGTERM. Others may have errors to print.
const TIME_TO_FINISH: Duration = Duration::from_secs(1);

/// From SIGTERM, or the user's signal, to SIGKILL.
const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(3);

enum Event {
    Signal(Signal),
    OutputClosed(io::Result<()>),
}

#[derive(Clone, Copy)]
enum Stage {
    Running,
    Finishing { until: Instant },
    Signalled { until: Instant },
}

/// Why the job failed.
struct Failure {
    message: String,
    status: u8,
}

struct Job {
    running: HashMap<Pid, u32>,
    succeeded: Vec<u32>,
    open_outputs: usize,
    stage: Stage,
    failure: Option<Failure>,
    events: Receiver<Event>,
    parent: Pid,
}

/// Runs the job. `signals` must be blocked, and `parent` is this process's parent.
pub fn supervise(
    ranks: Vec<(u32, Command)>,
    raw_output: bool,
    signals: SigSet,
    parent: Pid,
    conclude: impl FnOnce(&[u32]) -> Result<()>,
) -> Result<ExitCode> {
    let (sender, events) = mpsc::channel();
    let to_job = sender.clone();
    let listen = move || {
        while signals.wait().is_ok_and(|signal| to_job.send(Event::Signal(signal)).is_ok()) {}
    };
    // Before the ranks, which may use up the threads that the system allows.
    thread::Builder::new().spawn(listen).context("cannot start the job's supervisor")?;
    let (running, succeeded, stage) = (HashMap::new(), Vec::new(), Stage::Running);
    let mut job = Job { running, succeeded, open_outputs: 0, stage, failure: None, events, parent };
    for (rank, mut command) in ranks {
        if let Err(error) = job.start(rank, &mut command, raw_output, &sender) {
            job.fail(Failure::to_start(rank, &command, &error));
            break;
        }
    }
    job.wait();
    process_tree::kill_all(&[]);
    job.drain_output();
    if let Err(error) = conclude(&job.succeeded) {
        job.fail(Failure { message: format!("{error:#}"), status: 1 });
    }
    // Last, where the ranks' own output cannot bury it.
    Ok(job.failure.map_or(ExitCode::SUCCESS, |failure| {
        report(failure.message);
        ExitCode::from(failure.status)
    }))
}

impl Job {
    fn start(
        &mut self,
        rank: u32,
        command: &mut Command,
        raw_output: bool,
        events: &Sender<Event>,
    ) -> io::Result<()> {
        if rank != 0 {
            command.stdin(Stdio::null());
        }
        if !raw_output {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        let child = tie_to(getpid(), command).spawn()?;
        self.running.insert(Pid::from_raw(child.id() as i32), rank);
        if let (Some(stdout), Some(stderr)) = (child.stdout, child.stderr) {
            self.forward(rank, stdout, io::stdout(), events.clone())?;
            self.forward(rank, stderr, io::stderr(), events.clone())?;
        }
        Ok(())
    }

    fn forward(
        &mut self,
        rank: u32,
        from: impl Read + Send + 'static,
        to: impl Write + Send + 'static,
        events: Sender<Event>,
    ) -> io::Result<()> {
        thread::Builder::new().spawn(move || {
            // If our output is gone, closing the pipe tells the rank, as it would in a shell.
            let _ = events.send(Event::OutputClosed(output::label(rank, from, to)));
        })?;
        self.open_outputs += 1;
        Ok(())
    }

    /// Returns when no child is left, or when those that are left are to be killed.
    fn wait(&mut self) {
        while self.reap() && getppid() == self.parent {
            let event = match self.stage {
                Stage::Running => self.events.recv().ok(),
                Stage::Finishing { until } | Stage::Signalled { until } => {
                    let left = until.checked_duration_since(Instant::now());
                    left.and_then(|left| self.events.recv_timeout(left).ok())
                }
            };
            match (event, self.stage) {
                (Some(Event::OutputClosed(result)), _) => self.close_output(result),
                (Some(Event::Signal(Signal::SIGCHLD)), _) => {}
                // The kernel drops SIGTSTP for process groups that no shell controls.
                (Some(Event::Signal(Signal::SIGTSTP)), _) => {
                    process_tree::signal_all(Signal::SIGSTOP)
                }
                (Some(Event::Signal(Signal::SIGCONT)), _) => {
                    process_tree::signal_all(Signal::SIGCONT)
                }
                (None | Some(Event::Signal(Signal::SIGINT)), Stage::Signalled { .. }) => return,
                (Some(Event::Signal(_)), Stage::Signalled { .. }) => {}
                (Some(Event::Signal(signal)), _) => {
                    self.fail(Failure::by_signal("the job was stopped", signal as i32));
                    self.signal(signal);
                }
                (None, _) => self.signal(Signal::SIGTERM),
            }
        }
    }

    /// Notes the children that have ended, and tells whether any remain.
    fn reap(&mut self) -> bool {
        loop {
            let mut status = 0;
            // SAFETY: `status` is writable. nix's wrapper would lose a death by a real-time signal.
            let pid = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) };
            if pid <= 0 {
                return pid == 0;
            }
            let Some(rank) = self.running.remove(&Pid::from_raw(pid)) else { continue };
            match Failure::of_rank(rank, ExitStatus::from_raw(status)) {
                Some(failure) => self.fail(failure),
                None => self.succeeded.push(rank),
            }
            if self.running.is_empty() {
                self.finish();
            }
        }
    }

    fn close_output(&mut self, result: io::Result<()>) {
        self.open_outputs -= 1;
        if let Some(error) = result.err().filter(|error| error.kind() != ErrorKind::BrokenPipe) {
            let message = format!("cannot write the ranks' output: {error}; send it elsewhere");
            self.fail(Failure { message, status: 1 });
        }
    }

    fn fail(&mut self, failure: Failure) {
        self.failure.get_or_insert(failure);
        self.finish();
    }

    fn finish(&mut self) {
        if matches!(self.stage, Stage::Running) {
            self.stage = Stage::Finishing { until: Instant::now() + TIME_TO_FINISH };
        }
    }

    fn signal(&mut self, signal: Signal) {
        process_tree::signal_all(signal);
        self.stage = Stage::Signalled { until: Instant::now() + TIME_TO_CLEAN_UP };
    }

    /// Waits for the last lines, which a slow reader may hold up until the user loses patience.
    fn drain_output(&mut self) {
        while self.open_outputs > 0 && getppid() == self.parent {
            match self.events.recv() {
                Ok(Event::OutputClosed(result)) => self.close_output(result),
                Ok(Event::Signal(Signal::SIGCHLD | Signal::SIGCONT | Signal::SIGTSTP)) => {}
                Ok(Event::Signal(signal)) => {
                    return self.fail(Failure::by_signal("the output was cut", signal as i32));
                }
                Err(_) => return,
            }
        }
    }
}

/// Makes `command` die with `supervisor`, or not start if that has died already.
fn tie_to(supervisor: Pid, command: &mut Command) -> &mut Command {
    let prepare = move || {
        // The last resort, for when the parent and the supervisor are killed together.
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        SigSet::empty().thread_set_mask()?;
        if getppid() == supervisor { Ok(()) } else { Err(Errno::ESRCH.into()) }
    };
    // SAFETY: `prepare` makes only system calls, which are safe between fork and exec.
    unsafe { command.process_group(0).pre_exec(prepare) }
}

impl Failure {
    fn of_rank(rank: u32, status: ExitStatus) -> Option<Self> {
        if let Some(signal) = status.signal() {
            return Some(Self::by_signal(
                &format!("rank {rank} failed first: it was killed"),
                signal,
            ));
        }
        let status = status.code().filter(|&code| code != 0)? as u8;
        let message = format!("rank {rank} failed first: it exited with status {status}");
        Some(Self { message, status })
    }

    fn by_signal(what: &str, signal: i32) -> Self {
        let name = Signal::try_from(signal).map_or("real-time", Signal::as_str);
        Self { message: format!("{what} by signal {signal} ({name})"), status: 128 + signal as u8 }
    }

    /// With the statuses that a shell gives.
    fn to_start(rank: u32, command: &Command, error: &io::Error) -> Self {
        let (status, remedy) = match error.kind() {
            ErrorKind::NotFound => (127, "check its name, and that its folder is on PATH"),
            ErrorKind::PermissionDenied => (126, "check that it is an executable file"),
            _ => (126, "check the file, and the limits in `ulimit -a`"),
        };
        let program = command.get_program().display();
        Self {
            message: format!("cannot start {program} as rank {rank}: {error}; {remedy}"),
            status,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_that_has_another_parent_by_now_does_not_start() {
        let run = |supervisor| tie_to(supervisor, &mut Command::new("true")).status();
        assert!(run(getpid()).unwrap().success());
        assert_eq!(run(getppid()).unwrap_err().raw_os_error(), Some(libc::ESRCH));
    }
}
