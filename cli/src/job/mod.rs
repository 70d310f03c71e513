//! Runs the ranks, and leaves no process behind.
//!
//! A killed process cannot clean up, so there are two. The parent is the one that the user started.
//! Its child, the *supervisor*, starts the ranks. Both adopt orphans, and when either dies the other
//! kills the job. The supervisor has a session of its own, so a signal to the parent's process group
//! cannot take both, and Ctrl-C reaches the ranks exactly once.

mod output;
mod process_tree;
mod supervisor;

use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, raise, signal};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork, getpid, setsid};

/// Runs each rank's command to the end. The caller must have started no thread.
///
/// What `prepare` returns is made before the first rank starts, and lives until the last has ended.
/// However the job ends, `conclude` then gets the ranks that exited with 0, and may fail the job.
pub fn run<T>(
    ranks: Vec<(u32, Command)>,
    raw_output: bool,
    prepare: impl FnOnce() -> Result<T>,
    conclude: impl FnOnce(&[u32]) -> Result<()>,
) -> Result<ExitCode> {
    let signals = block_signals()?;
    let (parent, inherited) = (getpid(), process_tree::children());
    prctl::set_child_subreaper(true)?;
    // SAFETY: the process has one thread, so the child may do anything.
    match unsafe { fork() }.context("cannot start the job's supervisor")? {
        ForkResult::Parent { child } => relay(signals, child, &inherited),
        ForkResult::Child => {
            setsid()?;
            prctl::set_child_subreaper(true)?;
            // This only wakes the supervisor, which then sees that its parent has changed.
            prctl::set_pdeathsig(Signal::SIGCHLD)?;
            let _prepared = prepare()?;
            supervisor::supervise(ranks, raw_output, signals, parent, conclude)
        }
    }
}

/// Makes the signals that we act on wait until they are asked for.
fn block_signals() -> Result<SigSet> {
    use Signal::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
    let mut signals = SigSet::empty();
    for wanted in [SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP] {
        // SAFETY: neither call installs a handler.
        let under_nohup = unsafe {
            let was_ignored = matches!(signal(wanted, SigHandler::SigDfl)?, SigHandler::SigIgn);
            wanted == SIGHUP && was_ignored && signal(wanted, SigHandler::SigIgn).is_ok()
        };
        if !under_nohup {
            signals.add(wanted);
        }
    }
    signals.thread_block()?;
    Ok(signals)
}

/// The parent's work: hands signals to the supervisor, and its status to the user.
fn relay(signals: SigSet, supervisor: Pid, inherited: &[Pid]) -> Result<ExitCode> {
    loop {
        match signals.wait()? {
            Signal::SIGCHLD => match waitpid(supervisor, Some(WaitPidFlag::WNOHANG))? {
                WaitStatus::Exited(_, status) => return Ok(ExitCode::from(status as u8)),
                WaitStatus::Signaled(_, signal, _) => {
                    process_tree::kill_all(inherited);
                    bail!("the job's supervisor was killed by {signal}, so the ranks were stopped");
                }
                _ => {}
            },
            signal => {
                kill(supervisor, signal)?;
                if signal == Signal::SIGTSTP {
                    raise(Signal::SIGSTOP)?;
                }
            }
        }
    }
}
