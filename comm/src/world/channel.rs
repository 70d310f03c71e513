//! One ordered sequence of calls among a set of ranks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use super::default::Choice;
use crate::health::Health;
use crate::transport::{StaleGraphs, Transport};
use crate::{
    Buffer, Call, CallLayout, DataType, Error, ErrorKind, Group, MemoryKind, Result, Stream, gpu,
    host,
};

/// Names one member's end of a channel within a world.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ChannelKey {
    /// The ranks that the model was split over.
    pub world_size: u32,
    /// This member's logical rank.
    pub rank: u32,
    /// [`Group::members`]. The group's order travels with each call.
    pub members: Vec<u32>,
    /// The plugin's `channel` field.
    pub channel: u32,
    /// Tells apart the execution contexts of one engine.
    pub context_index: u32,
}

impl ChannelKey {
    pub(crate) fn validate(&self) -> Result<()> {
        let Self { world_size, rank, members, .. } = self;
        if Group::new(members.clone())?.members() == members
            && members.contains(rank)
            && members.iter().all(|member| member < world_size)
        {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "rank {rank} of {world_size} cannot join the group {members:?}; a channel's members \
             ascend, lie below the world's size, and include the caller"
        )))
    }
}

/// A handle on a channel whose members have met.
#[derive(Clone)]
pub struct Channel(
    Arc<Inner>,
    /// For the launcher's world: which choice of the default world gave this handle.
    Option<Choice>,
);

struct Inner {
    transport: Box<dyn Transport>,
    health: Arc<Health>,
    members: Vec<u32>,
    rank: u32,
    memory: MemoryKind,
    stale: AtomicBool,
}

impl Channel {
    pub(crate) fn new(
        transport: Box<dyn Transport>,
        health: Arc<Health>,
        key: &ChannelKey,
        memory: MemoryKind,
    ) -> Self {
        let (members, rank, stale) = (key.members.clone(), key.rank, false.into());
        Self(Arc::new(Inner { transport, health, members, rank, memory, stale }), None)
    }

    pub(crate) fn while_chosen(self, choice: Option<Choice>) -> Self {
        Self(self.0, choice)
    }

    /// Whether the world has been rebound or replaced, so that it must be asked for a new channel.
    #[inline]
    pub fn is_stale(&self) -> bool {
        self.0.stale.load(Ordering::Acquire) || self.1.is_some_and(Choice::is_past)
    }

    /// Runs `call`, or on a GPU queues it. If that fails, poisons the outputs.
    pub fn run(&self, call: &Call, stream: Stream) -> Result<()> {
        let Inner { transport, health, members, rank, memory, .. } = &*self.0;
        if !call.group.members().iter().eq(members) {
            let ranks = call.group.ranks();
            let cause = format!("the group {ranks:?} is not the channel's {members:?}");
            return Err(Error::invalid(cause));
        }
        call.desc.check_end(*rank)?;
        let run = || {
            transport.run(call, stream).map_err(|error| {
                // The others are waiting for a kernel that will not run.
                let is_awaited =
                    error.kind() == ErrorKind::Environment || call.desc.fusion.has_gemm;
                if is_awaited { self.fail(error) } else { error }
            })
        };
        health.check().and_then(|()| run()).inspect_err(|_| {
            for (buffer, dtype) in call.outputs() {
                // The call's own error is the one that the user needs.
                let _ = poison(*memory, buffer, dtype, stream);
            }
        })
    }

    /// Fails the group for a call that was not queued. Peers could take a replay's data for it.
    pub(crate) fn fail(&self, error: Error) -> Error {
        let first = self.0.health.fail(error);
        self.0.transport.halt();
        first
    }

    /// The name of the algorithm that such a call would use.
    pub fn algorithm(&self, layout: &CallLayout) -> &'static str {
        self.0.transport.algorithm(layout)
    }

    pub(crate) fn transport(&self) -> &'static str {
        self.0.transport.name()
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.0.transport.refresh();
        self.0.health.check()
    }

    pub(crate) fn revoke(&self) -> Option<Weak<dyn StaleGraphs>> {
        if self.0.stale.swap(true, Ordering::AcqRel) {
            return None;
        }
        self.0.health.retire();
        self.0.transport.revoke()
    }
}

impl Drop for Inner {
    /// A program that only replays graphs may end before the watcher has seen their last fault.
    fn drop(&mut self) {
        self.transport.refresh();
    }
}

pub(crate) fn poison(
    memory: MemoryKind,
    buffer: Buffer,
    dtype: DataType,
    stream: Stream,
) -> Result<()> {
    match memory {
        _ if buffer.is_empty() || buffer.address().is_null() => {}
        MemoryKind::Gpu => gpu::fill(buffer, dtype.poison_byte(), stream)?,
        MemoryKind::Host => host::fill(buffer, dtype.poison_byte()),
    }
    Ok(())
}
