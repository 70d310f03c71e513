//! Hears of the failures that trtexec misses: a replayed CUDA graph has no status.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::process;

use anyhow::{Context, Result, bail};
use nix::sys::memfd::{MFdFlags, memfd_create};

/// The file that the ranks' libraries append to. It is in no folder, so nothing can leave it behind.
pub struct Faults(File);

impl Faults {
    pub fn new() -> Result<Self> {
        let file = memfd_create("mdtrt-faults", MFdFlags::MFD_CLOEXEC);
        Ok(Self(file.context("cannot make a file for the ranks' failures")?.into()))
    }

    /// It is this process's descriptor, since a script around trtexec may close inherited ones.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd())
    }

    /// Fails with the first failure that a rank has recorded.
    pub fn check(&self) -> Result<()> {
        let Some(line) = BufReader::new(&self.0).split(b'\n').next() else { return Ok(()) };
        let line = line.context("cannot read the ranks' failures")?;
        bail!(
            "a collective failed, so trtexec's outputs and timings are wrong: {}",
            String::from_utf8_lossy(&line)
        );
    }
}
