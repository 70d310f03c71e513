//! Finds and signals this process's children, adopted ones included.
//!
//! A child's id cannot be reused until we reap it, so no other process is ever signalled.

use std::fs;

use mdtrt_comm::process::parent_of;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getpgid, getpgrp, getpid};

pub fn children() -> Vec<Pid> {
    let me = getpid();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let processes = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    processes.map(Pid::from_raw).filter(|&pid| parent_of(pid) == Some(me.as_raw())).collect()
}

/// Signals each child's process group once.
pub fn signal_all(signal: Signal) {
    let mut groups: Vec<_> = children().into_iter().filter_map(group_of).collect();
    groups.sort();
    groups.dedup();
    for group in groups {
        let _ = killpg(group, signal);
    }
}

/// Kills and reaps every child but those in `spared`, then the orphans that this leaves, and so on.
pub fn kill_all(spared: &[Pid]) {
    loop {
        let mut killed = children();
        killed.retain(|child| !spared.contains(child) && kill(*child, Signal::SIGKILL).is_ok());
        if killed.is_empty() {
            return;
        }
        for child in killed {
            let _ = waitpid(child, None);
        }
    }
}

fn group_of(child: Pid) -> Option<Pid> {
    getpgid(Some(child)).ok().filter(|&group| group != getpgrp())
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::CommandExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_child_in_our_own_group_does_not_get_us_signalled() {
        for (group, is_signalled) in [(0, true), (getpgrp().as_raw(), false)] {
            let mut child = Command::new("true").process_group(group).spawn().unwrap();
            let pid = Pid::from_raw(child.id() as i32);
            let found = group_of(pid);
            child.wait().unwrap();
            assert_eq!(found, is_signalled.then_some(pid));
        }
    }
}
