//! Remembers recent calls by ticket, so that a failure can name the one that it stopped.

use crate::failure::Fault;
use crate::{Call, Collective, DataType, Error, Fusion, Header};

/// The calls of each kind that are remembered. CUDA lets fewer wait in a stream.
const DEPTH: usize = 2048;

/// Tickets count from 1. Captured calls have their own, so that eager ones never displace them.
pub(super) struct Ledger {
    entries: Vec<Option<Entry>>,
    /// The eager and the captured calls so far.
    counts: [u64; 2],
    /// Each order of the group that calls have used, kept once so that a call allocates nothing.
    orders: Vec<Vec<u32>>,
}

#[derive(Clone, Copy)]
struct Entry {
    ticket: u32,
    number: u64,
    collective: Collective,
    fusion: Fusion,
    dtype: DataType,
    order: usize,
    tag: u32,
    outer: u64,
    inner: u64,
}

impl Default for Ledger {
    fn default() -> Self {
        Self { entries: vec![None; 2 * DEPTH], counts: [0; 2], orders: Vec::new() }
    }
}

impl Ledger {
    /// Returns the call's ticket, which is even if it is captured, and at most 2^30.
    pub fn enter(&mut self, call: &Call, is_captured: bool) -> u32 {
        let Call { collective, dtype, group, tag, outer, inner, .. } = *call;
        let count = &mut self.counts[usize::from(is_captured)];
        let ticket = (2 * *count % (1 << 30)) as u32 + u32::from(is_captured) + 1;
        *count += 1;
        let order = self.orders.iter().take_while(|&order| order != group.ranks()).count();
        if order == self.orders.len() {
            self.orders.push(group.ranks().to_vec());
        }
        let (number, outer, inner) = (self.counts.iter().sum(), outer as u64, inner as u64);
        let fusion = call.fusion();
        self.entries[ticket as usize % (2 * DEPTH)] =
            Some(Entry { ticket, number, collective, fusion, dtype, order, tag, outer, inner });
        ticket
    }

    /// The error of `rank` in the call with this ticket, unless that is forgotten.
    pub fn describe(&self, ticket: u32, rank: u32, fault: &Fault) -> Option<Error> {
        let entry = self.entries[ticket as usize % (2 * DEPTH)].filter(|e| e.ticket == ticket)?;
        let Entry { number, collective, fusion, dtype, order, tag, outer, inner, .. } = entry;
        let ranks = self.orders[order].clone();
        let header = Header { collective, fusion, dtype, ranks, tag, outer, inner };
        let error = fault.describe(rank, number, &header);
        let note = if ticket.is_multiple_of(2) {
            " (in a graph, whose replays are not counted)"
        } else {
            ""
        };
        Some(Error::new(error.kind(), format!("{error}{note}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Buffer, Group};

    #[test]
    fn calls_keep_their_names_when_tickets_wrap() {
        // SAFETY: an empty buffer may be null.
        let (empty, group) = (unsafe { Buffer::new(std::ptr::null(), 0) }, Group::new(vec![0]));
        let group = &group.unwrap();
        let call = Call::plain(Collective::AllGather, DataType::Fp16, group, [0, 1], empty, empty);
        let start = (1 << 29) - 2;
        let mut ledger = Ledger { counts: [start; 2], ..Ledger::default() };
        let tickets =
            Vec::from_iter((1..=8).map(|tag| ledger.enter(&Call { tag, ..call }, tag % 2 == 0)));
        assert_eq!(tickets[3..5], [1 << 30, 1]);
        for (tag, ticket) in (1..).zip(tickets) {
            let error = ledger.describe(ticket, 0, &Fault::InUse).unwrap().to_string();
            let phrases = [format!("call {},", 2 * start + tag), format!("tag {tag})")];
            assert!(phrases.iter().all(|phrase| error.contains(phrase)), "{error}");
            assert_eq!(error.contains("in a graph"), tag % 2 == 0, "{error}");
        }
    }
}
