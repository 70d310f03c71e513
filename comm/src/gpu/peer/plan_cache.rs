//! Spares a call the planning that one like it has had.
//!
//! That work is most of what mdtrt would add to a launch, and a model's calls mostly differ in
//! nothing but their tags and addresses. The channel remembers, and not each layer, so that this
//! stays in the CPU's cache and a new shape is planned once.

use super::{Launches, PeerBuffers};
use crate::{CallDesc, CallLayout, Result};

/// Enough for the kinds of call that take turns in a model.
const CAPACITY: usize = 4;

/// The launches of a channel's latest layouts.
#[derive(Default)]
pub(super) struct PlanCache {
    /// A description, and its group's order code, which is exact for the groups that we serve.
    keys: [Option<(CallDesc, u32)>; CAPACITY],
    launches: [Option<Launches>; CAPACITY],
    oldest: usize,
}

impl PlanCache {
    pub fn get(&mut self, buffers: &PeerBuffers, layout: &CallLayout) -> Result<&mut Launches> {
        let (desc, order) = (&layout.desc, layout.group.order_code());
        let is_it = |key: &Option<_>| matches!(key, Some((a, b)) if a == desc && *b == order);
        if let Some(at) = self.keys.iter().position(is_it) {
            return Ok(self.launches[at].as_mut().expect("launches for each key"));
        }
        let (at, launches) = (self.oldest, Launches::new(buffers, layout)?);
        (self.keys[at], self.oldest) = (Some((*desc, order)), (at + 1) % CAPACITY);
        Ok(self.launches[at].insert(launches))
    }
}
