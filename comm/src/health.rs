//! Whether a channel has failed.

use std::fs::File;
use std::io::Write;
use std::sync::{Arc, OnceLock};

use crate::failure::{self, Departure};
use crate::{Error, Result, settings};

/// One per channel, shared with its watcher. The first failure sticks.
#[derive(Default)]
pub(crate) struct Health {
    end: OnceLock<(Error, Departure)>,
    binding: Option<Arc<Health>>,
}

impl Health {
    /// For a channel of the binding whose own health is `binding`.
    pub fn within(binding: Arc<Health>) -> Self {
        Self { end: OnceLock::new(), binding: Some(binding) }
    }

    /// Records and logs `error` unless the channel has failed before. Returns the first failure.
    pub fn fail(&self, error: Error) -> Error {
        // A binding ends its channels in turn, so this one may have heard another leave first.
        if let Some(end) = self.binding.as_ref().and_then(|binding| binding.end.get()) {
            self.end.get_or_init(|| end.clone());
        }
        let how = Departure::Failed(error.to_string());
        let mut is_first = false;
        let (first, _) = self.end.get_or_init(|| {
            is_first = true;
            // Before any thread can see the failure, and end the process.
            tell_launcher(&error);
            (error, how)
        });
        if is_first {
            log::error!("{first}");
        }
        first.clone()
    }

    /// Ends the channel because its world was rebound. That is no failure for the log or the peers.
    pub fn retire(&self) {
        self.end.get_or_init(|| (Error::group_failed(failure::REBOUND), Departure::Finished));
    }

    pub fn is_retired(&self) -> bool {
        self.departure() == Some(&Departure::Finished)
    }

    pub fn check(&self) -> Result<()> {
        self.end.get().map_or(Ok(()), |(error, _)| Err(error.clone()))
    }

    /// What to tell the peers, once the channel has ended.
    pub fn departure(&self) -> Option<&Departure> {
        self.end.get().map(|(_, how)| how)
    }
}

/// Adds `error` to the file that the launcher has named, if it has.
fn tell_launcher(error: &Error) {
    if let Some(path) = settings::path(settings::FAULT_FILE) {
        let file = File::options().append(true).create(true).open(path);
        // The error itself is logged, and matters more than this one.
        let _ = file.and_then(|mut file| file.write_all(format!("{error}\n").as_bytes()));
    }
}
