//! The ways in which data moves between members.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ReduceOp;

/// How a call moves data. A root is a rank, not a position.
///
/// A *piece* is what one member sends to another. A *full* tensor has one piece for each position
/// in the group, joined along an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Collective {
    /// Piece to piece.
    AllReduce(ReduceOp),
    /// Piece to full.
    AllGather,
    /// Full to piece.
    ReduceScatter(ReduceOp),
    /// Full to full.
    AllToAll,
    /// Piece to piece, from the given root.
    Broadcast(u32),
    /// Piece to piece, with zeros off the given root.
    ReduceToRoot(ReduceOp, u32),
    /// Piece to full, with zeros off the given root.
    GatherToRoot(u32),
    /// Full to piece, from the given root.
    ScatterFromRoot(u32),
    /// Piece to piece, from the given root, which has no output, to a member that has no input.
    Send(u32),
}

/// All that transports need to know of a collective.
#[derive(Default)]
struct Pattern {
    reduce_op: Option<ReduceOp>,
    sole_sender: Option<u32>,
    sole_receiver: Option<u32>,
    splits_input: bool,
    joins_output: bool,
}

impl Collective {
    /// The only collective that fuses with other work.
    pub const SUM: Self = Self::AllReduce(ReduceOp::Sum);

    #[inline]
    fn pattern(self) -> (&'static str, Pattern) {
        let plain = Pattern::default();
        let (splits_input, joins_output) = (true, true);
        match self {
            Self::AllReduce(op) => ("AllReduce", Pattern { reduce_op: Some(op), ..plain }),
            Self::AllGather => ("AllGather", Pattern { joins_output, ..plain }),
            Self::ReduceScatter(op) => {
                ("ReduceScatter", Pattern { reduce_op: Some(op), splits_input, ..plain })
            }
            Self::AllToAll => ("AllToAll", Pattern { splits_input, joins_output, ..plain }),
            Self::Broadcast(root) => ("Broadcast", Pattern { sole_sender: Some(root), ..plain }),
            Self::Send(root) => ("Send/Recv", Pattern { sole_sender: Some(root), ..plain }),
            Self::ReduceToRoot(op, root) => {
                let (reduce_op, sole_receiver) = (Some(op), Some(root));
                ("ReduceToRoot", Pattern { reduce_op, sole_receiver, ..plain })
            }
            Self::GatherToRoot(root) => {
                ("GatherToRoot", Pattern { sole_receiver: Some(root), joins_output, ..plain })
            }
            Self::ScatterFromRoot(root) => {
                ("ScatterFromRoot", Pattern { sole_sender: Some(root), splits_input, ..plain })
            }
        }
    }

    /// Every collective that all members call alike, with this operation and root where it has one.
    pub const fn all(op: ReduceOp, root: u32) -> [Self; 8] {
        [
            Self::AllReduce(op),
            Self::AllGather,
            Self::ReduceScatter(op),
            Self::AllToAll,
            Self::Broadcast(root),
            Self::ReduceToRoot(op, root),
            Self::GatherToRoot(root),
            Self::ScatterFromRoot(root),
        ]
    }

    /// The name that users see.
    pub fn name(self) -> &'static str {
        self.pattern().0
    }

    /// How values combine, unless they only move.
    pub fn reduce_op(self) -> Option<ReduceOp> {
        self.pattern().1.reduce_op
    }

    /// The only rank that sends, if there is just one.
    pub fn sole_sender(self) -> Option<u32> {
        self.pattern().1.sole_sender
    }

    /// The only rank that receives, if there is just one. The others' outputs are zeros.
    pub fn sole_receiver(self) -> Option<u32> {
        self.pattern().1.sole_receiver
    }

    /// Whether the input is a full tensor, with another piece for each receiver.
    pub fn splits_input(self) -> bool {
        self.pattern().1.splits_input
    }

    /// Whether the output is a full tensor, with a piece from each sender.
    pub fn joins_output(self) -> bool {
        self.pattern().1.joins_output
    }

    /// Whether it splits or joins along an axis.
    pub fn has_axis(self) -> bool {
        self.splits_input() || self.joins_output()
    }

    /// The root, if there is one.
    pub fn root(self) -> Option<u32> {
        self.sole_sender().or(self.sole_receiver())
    }

    /// Whether the member `rank` sends data.
    pub(crate) fn sends(self, rank: u32) -> bool {
        self.sole_sender().is_none_or(|root| root == rank)
    }

    /// Whether the member `rank` receives data.
    pub(crate) fn receives(self, rank: u32) -> bool {
        self != Self::Send(rank) && self.sole_receiver().is_none_or(|root| root == rank)
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if let Some(op) = self.reduce_op() {
            write!(f, "({op})")?;
        }
        self.root().map_or(Ok(()), |root| write!(f, " with root {root}"))
    }
}
