//! One ordered sequence of calls among a set of ranks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use crate::health::Health;
use crate::recent::Recent;
use crate::stand_in::Choice;
use crate::transport::{StaleGraphs, Transport};
use crate::validate::{outputs, validate};
use crate::{
    Buffer, Call, DataType, Error, ErrorKind, Gemm, Group, Header, MemoryKind, Result, Stream, gpu,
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
    pub context: u32,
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
    /// For the launcher's world: which choice of its stand-in gave this handle.
    Option<Choice>,
);

struct Inner {
    transport: Box<dyn Transport>,
    health: Arc<Health>,
    members: Vec<u32>,
    rank: u32,
    memory: MemoryKind,
    stale: AtomicBool,
    recent: Mutex<Recent>,
}

impl Channel {
    pub(crate) fn new(
        transport: Box<dyn Transport>,
        health: Arc<Health>,
        key: &ChannelKey,
        memory: MemoryKind,
    ) -> Self {
        let (members, rank) = (key.members.clone(), key.rank);
        let (stale, recent) = (false.into(), Recent::new(&members).into());
        Self(Arc::new(Inner { transport, health, members, rank, memory, stale, recent }), None)
    }

    pub(crate) fn while_chosen(self, choice: Option<Choice>) -> Self {
        Self(self.0, choice)
    }

    /// Whether the world has been rebound or replaced, so that it must be asked for a new channel.
    #[inline]
    pub fn is_stale(&self) -> bool {
        self.0.stale.load(Ordering::Acquire) || self.1.is_some_and(Choice::is_past)
    }

    /// Runs `call`, or on a GPU queues it. If the group has failed, poisons the outputs.
    pub fn run(&self, call: &Call, stream: Stream) -> Result<()> {
        // Waiting for another thread here would hide that two calls run at once.
        let (mut recent, mut unkept) = (self.0.recent.try_lock().ok(), None);
        let launches = match &mut recent {
            Some(recent) => recent.validate(call, &self.0.members)?,
            None => validate(call, None, &self.0.members).map(|()| &mut unkept)?,
        };
        self.run_or_poison(call, stream, |transport| {
            transport.run_again(call, launches, stream).map_err(|error| match error.kind() {
                // The others are waiting for a kernel that will not run.
                ErrorKind::Environment => self.fail(error),
                _ => error,
            })
        })
    }

    /// The same for a sum or a norm whose input is `gemm`. The call's own `input` is ignored.
    pub fn run_gemm(&self, gemm: &Gemm, call: &Call, stream: Stream) -> Result<()> {
        validate(call, Some(gemm), &self.0.members)?;
        let is_first = call.group.ranks()[0] == self.0.rank;
        let gemm = Gemm { bias: gemm.bias.filter(|_| is_first), ..*gemm };
        let call = &Call { input: call.sum(), has_product: true, ..*call };
        self.run_or_poison(call, stream, |transport| match call.piece_bytes() {
            0 => transport.run(call, stream),
            // The others may be waiting already.
            _ => transport.run_gemm(&gemm, call, stream).map_err(|error| self.fail(error)),
        })
    }

    /// Fails the group for a call that was not queued. Peers could take a replay's data for it.
    fn fail(&self, error: Error) -> Error {
        let first = self.0.health.fail(error);
        self.0.transport.halt();
        first
    }

    fn run_or_poison(
        &self,
        call: &Call,
        stream: Stream,
        run: impl FnOnce(&dyn Transport) -> Result<()>,
    ) -> Result<()> {
        let Inner { transport, health, memory, .. } = &*self.0;
        health.check().and_then(|()| run(&**transport)).inspect_err(|_| {
            for output in outputs(call) {
                // The call's own error is the one that the user needs.
                let _ = poison(*memory, output.buffer, output.dtype, stream);
            }
        })
    }

    /// The name of the algorithm that such a call would use.
    pub fn algorithm(&self, call: &Header) -> &'static str {
        self.0.transport.algorithm(call)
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

pub(crate) fn poison(
    memory: MemoryKind,
    buffer: Buffer,
    dtype: DataType,
    stream: Stream,
) -> Result<()> {
    match memory {
        _ if buffer.is_empty() => {}
        MemoryKind::Gpu => gpu::fill(buffer, dtype.poison_byte(), stream)?,
        MemoryKind::Host => host::fill(buffer, dtype.poison_byte()),
    }
    Ok(())
}
