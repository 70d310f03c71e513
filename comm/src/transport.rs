//! What a channel needs from a way of moving tensors.

use std::sync::Weak;

use crate::{Call, CallLayout, Result, Stream};

pub(crate) trait Transport: Send + Sync {
    /// The name that users see.
    fn name(&self) -> &'static str;

    /// The name of the algorithm that such a call would use.
    fn algorithm(&self, _layout: &CallLayout) -> &'static str {
        self.name()
    }

    /// Runs or queues `call`, whose members are the channel's.
    fn run(&self, call: &Call, stream: Stream) -> Result<()>;

    /// Copies any asynchronous failure into the channel's health, without waiting for a call.
    fn refresh(&self) {}

    /// Keeps captured graphs from sending, because the group has failed on the host.
    fn halt(&self) {}

    /// Makes captured graphs fail, because the world was rebound. The result lives as long as they.
    fn revoke(&self) -> Option<Weak<dyn StaleGraphs>>;
}

/// The graphs that were captured on a channel before its world was rebound.
pub(crate) trait StaleGraphs: Send + Sync {
    /// Fails if one has been replayed since.
    fn check_replays(&self) -> Result<()>;
}
