//! The ranks that take part in a call.

use std::sync::Arc;

use crate::{Error, Result};

/// The ranks that take part in a call, in the order of gathered pieces and of the sum.
#[derive(Clone, Debug)]
pub struct Group(Arc<Inner>);

impl Eq for Group {}

impl PartialEq for Group {
    /// All the rest follows from the ranks.
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.ranks().iter().eq(other.ranks())
    }
}

#[derive(Debug)]
struct Inner {
    ranks: Vec<u32>,
    members: Vec<u32>,
    member_indices: Vec<usize>,
    order_code: u32,
}

/// An order code holds this many member indices exactly, in four bits each.
const CODED_MEMBERS: usize = 8;

impl Group {
    /// The most ranks in a world, and so in a group.
    pub const MAX_RANKS: usize = 4096;

    /// A group of distinct `ranks`.
    pub fn new(ranks: Vec<u32>) -> Result<Self> {
        if !(1..=Self::MAX_RANKS).contains(&ranks.len()) {
            let (count, most) = (ranks.len(), Self::MAX_RANKS);
            return Err(Error::invalid(format!("a group has 1 to {most} ranks, not {count}")));
        }
        let mut members = ranks.clone();
        members.sort_unstable();
        if let Some(pair) = members.windows(2).find(|pair| pair[0] == pair[1]) {
            let rank = pair[0];
            return Err(Error::invalid(format!("the group lists rank {rank} twice; list it once")));
        }
        let index = |rank| members.partition_point(|member| member < rank);
        let member_indices: Vec<_> = ranks.iter().map(index).collect();
        let indices = member_indices.iter().map(|&index| index as u32);
        let order_code = match ranks.len() {
            _ if ranks == members => 0,
            ..=CODED_MEMBERS => indices.fold(0, |code, index| code << 4 | index),
            _ => (super::header::hash(0, indices) >> 32) as u32 | 1,
        };
        Ok(Self(Arc::new(Inner { ranks, members, member_indices, order_code })))
    }

    /// The ranks in the group's order. An index into these is a *position*.
    pub fn ranks(&self) -> &[u32] {
        &self.0.ranks
    }

    /// The ranks in ascending order. An index into these is a *member index*.
    pub fn members(&self) -> &[u32] {
        &self.0.members
    }

    pub(crate) fn is_ascending(&self) -> bool {
        self.order_code() == 0
    }

    /// One word that tells apart the orders of these members.
    pub(crate) fn order_code(&self) -> u32 {
        self.0.order_code
    }

    /// The ranks in the order with this code, if that is ascending or there are at most eight.
    pub(crate) fn decode_order(code: u32, members: &[u32]) -> Option<Vec<u32>> {
        let rank_at = |digit: usize| members.get((code >> (4 * digit) & 0xf) as usize).copied();
        match members.len() {
            _ if code == 0 => Some(members.into()),
            count @ ..=CODED_MEMBERS => (0..count).rev().map(rank_at).collect(),
            _ => None,
        }
    }

    /// How many ranks take part.
    pub fn size(&self) -> usize {
        self.ranks().len()
    }

    /// The position of `rank`, if it takes part.
    pub fn position(&self, rank: u32) -> Option<usize> {
        self.ranks().iter().position(|&other| other == rank)
    }

    /// The member index of the rank at each position.
    pub fn member_indices(&self) -> impl Iterator<Item = usize> + '_ {
        self.0.member_indices.iter().copied()
    }
}
