//! Removes an engine that trtexec began and did not finish.
//!
//! trtexec empties the file as it starts to build, and later goes on to time the engine. So a rank
//! that was stopped may have left a whole engine or a useless file, and only the file can tell.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::report;

/// The file that `--saveEngine` names.
pub struct SavedEngine {
    path: PathBuf,
    /// How it was before the job.
    before: Option<Version>,
}

/// The inode, the size and the time of the last write.
type Version = (u64, u64, i64, i64);

impl SavedEngine {
    pub fn at(path: PathBuf) -> Self {
        Self { before: version(&path), path }
    }

    /// Leaves alone a file that the job has not written to, a link to it, a FIFO and a device.
    pub fn remove_if_unfinished(&self) {
        let path = &self.path;
        let is_written = version(path).is_some_and(|now| Some(now) != self.before);
        if is_written && is_whole(path).is_ok_and(|is_whole| !is_whole) {
            report(match path.canonicalize().and_then(fs::remove_file) {
                Ok(()) => format!("removed {}, which trtexec did not finish", path.display()),
                Err(error) => format!("cannot remove the unfinished {}: {error}", path.display()),
            });
        }
    }
}

fn version(path: &Path) -> Option<Version> {
    let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    Some((file.ino(), file.len(), file.mtime(), file.mtime_nsec()))
}

/// A plan starts with a tag, `ftrt` or RTX's `vtrt`, and the version of its header. Version 0 has
/// the plan's size at byte 16. A plan of another version counts as whole.
fn is_whole(path: &Path) -> io::Result<bool> {
    let (mut file, mut header) = (File::open(path)?, [0; 24]);
    let size = file.metadata()?.len();
    if size < header.len() as u64 {
        return Ok(false);
    }
    file.read_exact(&mut header)?;
    Ok(match header {
        [_, b't', b'r', b't', 0, 0, 0, 0, _, _, _, _, _, _, _, _, due @ ..] => {
            size >= u64::from_le_bytes(due)
        }
        [_, b't', b'r', b't', ..] => true,
        _ => false,
    })
}
