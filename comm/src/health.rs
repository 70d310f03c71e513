//! Whether a channel has failed.

use std::sync::{Arc, OnceLock};

use crate::failure::{self, Departure};
use crate::{Error, Result};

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
        // Rebinding retires channels in turn, so this one may have heard another leave first.
        if self.binding.as_ref().is_some_and(|binding| binding.check().is_err()) {
            self.retire();
        }
        let how = Departure::Failed(error.to_string());
        let mut is_first = false;
        let (first, _) = self.end.get_or_init(|| {
            is_first = true;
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

    pub fn check(&self) -> Result<()> {
        self.end.get().map_or(Ok(()), |(error, _)| Err(error.clone()))
    }

    /// What to tell the peers, once the channel has ended.
    pub fn departure(&self) -> Option<&Departure> {
        self.end.get().map(|(_, how)| how)
    }
}
