//! Gives each execution context of a layer its own channel, the same one on every rank.
//!
//! TensorRT tells contexts apart only by a pointer, which means nothing to another rank. But every
//! rank makes its contexts in the same order, so that order numbers them.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, MutexGuard};

use mdtrt_comm::{ChannelKey, Error, Result, Stream, World, lock};

use crate::LayerSpec;

/// The live plugins that serve a context, by an id that rises in order of creation.
type Contexts = BTreeMap<u64, ExecutionContext>;

struct ExecutionContext {
    layer: Arc<LayerSpec>,
    world: World,
    /// What the host calls the context, if it says.
    handle: Option<NonZeroUsize>,
    /// The id of the context's first plugin.
    first_id: u64,
    /// Chosen when first needed, then kept.
    number: Option<u32>,
}

fn live() -> MutexGuard<'static, Contexts> {
    static LIVE: Mutex<Contexts> = Mutex::new(BTreeMap::new());
    lock(&LIVE)
}

/// A plugin's place among the live contexts.
pub(crate) struct Registration(u64);

impl Registration {
    /// Also gives the context's world. That is `world`, unless the context has plugins already: those
    /// of another profile may come late, and on another thread.
    pub(crate) fn new(
        layer: &Arc<LayerSpec>,
        world: &World,
        handle: Option<NonZeroUsize>,
    ) -> (Self, World) {
        let mut contexts = live();
        let id = contexts.last_key_value().map_or(0, |(last, _)| last + 1);
        let known = handle.and_then(|_| contexts.values().rfind(|it| it.handle == handle));
        let (first_id, world) = known.map_or((id, world), |it| (it.first_id, &it.world));
        let (layer, world) = (layer.clone(), world.clone());
        contexts.insert(
            id,
            ExecutionContext { layer, world: world.clone(), handle, first_id, number: None },
        );
        (Self(id), world)
    }

    pub(crate) fn channel_key(&self) -> Result<ChannelKey> {
        channel_key(&mut live(), self.0)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // Dropped after the lock: the last handle to a world closes its channels.
        let _context = live().remove(&self.0);
    }
}

/// Meets now for each context of `world` that runs as `rank`, or for all that it has.
pub fn connect(world: &World, rank: Option<u32>, stream: Stream) -> Result<()> {
    let mut meetings = Vec::new();
    let mut contexts = live();
    let wanted = |context: &ExecutionContext| context.world.is(world);
    let ids: Vec<_> = contexts.iter().filter(|(_, it)| wanted(it)).map(|(&id, _)| id).collect();
    for id in ids {
        let layer = contexts[&id].layer.clone();
        let named = |error: Error| error.within(layer.title());
        let runs_as = world.rank(layer.world_size(), layer.rank()).map_err(named)?;
        if rank.is_none_or(|rank| rank == runs_as) {
            meetings.push((channel_key(&mut contexts, id).map_err(named)?, layer));
        }
    }
    drop(contexts);

    let mut shared = meetings.iter().map(|(key, _)| key).filter(|key| key.members.len() > 1);
    if let Some(first) = shared.next()
        && let Some(other) = shared.find(|key| key.rank != first.rank)
    {
        return Err(Error::invalid(format!(
            "this world has contexts of ranks {} and {}, and one thread cannot wait for both; \
             connect each rank from a thread of its own, naming the rank",
            first.rank, other.rank
        )));
    }
    // With one order on all ranks, overlapping groups cannot wait for each other in a circle.
    meetings.sort_by_cached_key(|(key, _)| (key.members.clone(), key.channel, key.context_index));
    for (key, layer) in meetings {
        world.channel(&key, stream).map_err(|error| error.within(layer.title()))?;
    }
    Ok(())
}

fn channel_key(contexts: &mut Contexts, id: u64) -> Result<ChannelKey> {
    let ExecutionContext { layer, world, number, .. } = &contexts[&id];
    let (world_size, group) = (layer.world_size(), layer.group());
    let rank = world.rank(world_size, layer.rank())?;
    if group.position(rank).is_none() {
        return Err(Error::environment(format!(
            "rank {rank} is not in the group {:?}; give it an engine whose groups include it",
            group.ranks()
        )));
    }
    layer.check_end(rank)?;
    let context_index = number.unwrap_or_else(|| free_number(contexts, id));
    let members = group.members().into();
    let key = ChannelKey { world_size, rank, members, channel: layer.channel(), context_index };
    contexts.entry(id).and_modify(|it| it.number = Some(context_index));
    Ok(key)
}

/// The contexts of a layer and world that have no number yet are due the free numbers in order of
/// creation. So it does not matter which runs first, and a recreated context gets the old number.
fn free_number(contexts: &Contexts, id: u64) -> u32 {
    let ExecutionContext { layer, world, first_id, .. } = &contexts[&id];
    let twins = contexts.values().filter(|it| it.layer.is_twin_of(layer) && it.world.is(world));
    let numbered: BTreeMap<_, _> =
        twins.clone().filter_map(|it| Some((it.first_id, it.number?))).collect();
    if let Some(&number) = numbered.get(first_id) {
        return number;
    }
    let is_due_first = |other: &u64| other < first_id && !numbered.contains_key(other);
    let older: BTreeSet<_> = twins.map(|it| it.first_id).filter(is_due_first).collect();
    let is_free = |number: &u32| numbered.values().all(|taken| taken != number);
    (0..).filter(is_free).nth(older.len()).expect("an endless range")
}
