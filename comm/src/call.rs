//! One collective call, as every transport sees it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Buffer, DataType, Error, ReduceOp, Result};

/// The ranks that take part in a call, in the order of gathered pieces and of the sum.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    ranks: Vec<u32>,
    members: Vec<u32>,
    member_indices: Vec<usize>,
    is_ascending: bool,
}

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
        let member_indices = ranks.iter().map(index).collect();
        Ok(Self { is_ascending: ranks == members, ranks, members, member_indices })
    }

    /// The ranks in the group's order. An index into these is a *position*.
    pub fn ranks(&self) -> &[u32] {
        &self.ranks
    }

    /// The ranks in ascending order. An index into these is a *member index*.
    pub fn members(&self) -> &[u32] {
        &self.members
    }

    pub(crate) fn is_ascending(&self) -> bool {
        self.is_ascending
    }

    /// How many ranks take part.
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// The position of `rank`, if it takes part.
    pub fn position(&self, rank: u32) -> Option<usize> {
        self.ranks.iter().position(|&other| other == rank)
    }

    /// The member index of the rank at each position.
    pub fn member_indices(&self) -> impl Iterator<Item = usize> + '_ {
        self.member_indices.iter().copied()
    }
}

/// What a call does. A root is a rank, not a position.
///
/// A *piece* is `[outer, inner]` elements. A *whole* is `[outer, N, inner]`: one piece for each
/// position in the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Collective {
    /// Piece to piece.
    AllReduce(ReduceOp),
    /// Piece to whole.
    AllGather,
    /// Whole to piece.
    ReduceScatter(ReduceOp),
    /// Whole to whole.
    AllToAll,
    /// Piece to piece, from the given root.
    Broadcast(u32),
    /// Piece to piece, with zeros off the given root.
    ReduceToRoot(ReduceOp, u32),
    /// Piece to whole, with zeros off the given root.
    GatherToRoot(u32),
    /// Whole to piece, from the given root.
    ScatterFromRoot(u32),
    /// Piece to piece: a sum, then the call's [`Norm`] over each of the `outer` rows.
    AllReduceRmsNorm,
}

impl Collective {
    /// Every collective, with this operation and root where it has one.
    pub const fn all(op: ReduceOp, root: u32) -> [Self; 9] {
        [
            Self::AllReduce(op),
            Self::AllReduceRmsNorm,
            Self::AllGather,
            Self::ReduceScatter(op),
            Self::AllToAll,
            Self::Broadcast(root),
            Self::ReduceToRoot(op, root),
            Self::GatherToRoot(root),
            Self::ScatterFromRoot(root),
        ]
    }

    /// The name of the plugin that makes this call.
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce(_) => "AllReduce",
            Self::AllGather => "AllGather",
            Self::ReduceScatter(_) => "ReduceScatter",
            Self::AllToAll => "AllToAll",
            Self::Broadcast(_) => "Broadcast",
            Self::ReduceToRoot(..) => "ReduceToRoot",
            Self::GatherToRoot(_) => "GatherToRoot",
            Self::ScatterFromRoot(_) => "ScatterFromRoot",
            Self::AllReduceRmsNorm => "AllReduceRmsNorm",
        }
    }

    /// How values combine, unless they only move.
    pub fn reduce_op(self) -> Option<ReduceOp> {
        match self {
            Self::AllReduce(op) | Self::ReduceScatter(op) | Self::ReduceToRoot(op, _) => Some(op),
            Self::AllReduceRmsNorm => Some(ReduceOp::Sum),
            _ => None,
        }
    }

    /// The only rank that sends, if there is just one.
    pub fn sole_sender(self) -> Option<u32> {
        match self {
            Self::Broadcast(root) | Self::ScatterFromRoot(root) => Some(root),
            _ => None,
        }
    }

    /// The only rank that receives, if there is just one. The others' outputs are zeros.
    pub fn sole_receiver(self) -> Option<u32> {
        match self {
            Self::ReduceToRoot(_, root) | Self::GatherToRoot(root) => Some(root),
            _ => None,
        }
    }

    /// Whether the member `rank` sends data.
    pub(crate) fn sends(self, rank: u32) -> bool {
        self.sole_sender().is_none_or(|root| root == rank)
    }

    /// Whether the member `rank` receives data.
    pub(crate) fn receives(self, rank: u32) -> bool {
        self.sole_receiver().is_none_or(|root| root == rank)
    }

    /// The root, if there is one.
    pub fn root(self) -> Option<u32> {
        self.sole_sender().or(self.sole_receiver())
    }

    /// Whether the input is a whole, with another piece for each receiver.
    pub fn splits_input(self) -> bool {
        matches!(self, Self::ReduceScatter(_) | Self::AllToAll | Self::ScatterFromRoot(_))
    }

    /// Whether the output is a whole, with a piece from each sender.
    pub fn joins_output(self) -> bool {
        matches!(self, Self::AllGather | Self::AllToAll | Self::GatherToRoot(_))
    }

    /// Fails unless this collective takes tensors of `dtype`.
    pub fn check_type(self, dtype: DataType) -> Result<()> {
        let floats_only = self == Self::AllReduceRmsNorm || self.reduce_op() == Some(ReduceOp::Avg);
        let takes = |dtype: DataType| {
            dtype.is_float()
                || (dtype.is_integer() && !floats_only)
                || (dtype == DataType::Fp8 && self.reduce_op().is_none())
        };
        if takes(dtype) {
            return Ok(());
        }
        let names: Vec<_> =
            DataType::ALL.into_iter().filter(|&other| takes(other)).map(DataType::name).collect();
        Err(Error::invalid(format!(
            "{self} does not support {dtype}; cast the input to one of {}",
            names.join(", ")
        )))
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if let Some(op) = self.reduce_op().filter(|_| *self != Self::AllReduceRmsNorm) {
            write!(f, "({op})")?;
        }
        self.root().map_or(Ok(()), |root| write!(f, " with root {root}"))
    }
}

/// How the norm's result is stored. Each `scale` is one fp32 dequantisation scale.
///
/// Quantising starts from y rounded to the data's type. Casts round to nearest even and saturate.
#[derive(Clone, Copy, Debug)]
pub enum Quant<'a> {
    /// In the data's type.
    None,
    /// As `e4m3(y / scale)`.
    Fp8 {
        /// The tensor's scale.
        scale: Buffer<'a>,
    },
    /// For each [`Quant::NVFP4_BLOCK`] values, `b = e4m3(max|y| / 6 / scale)`, and each value as
    /// `e2m1(y / (b * scale))`. Values are 0 where `b` is 0 or NaN; `b` is NaN if any y is.
    Nvfp4 {
        /// The scale of the block scales.
        scale: Buffer<'a>,
        /// Receives each block's `b`, row by row.
        block_scales: Buffer<'a>,
    },
}

impl Quant<'_> {
    /// The values that share one NVFP4 block scale.
    pub const NVFP4_BLOCK: usize = 16;
}

/// The part of `AllReduceRmsNorm` that follows the sum. With T the data's type:
///
/// `r = T(T(sum + bias) + residual)` and `y = T(r / sqrt(mean(r²) + epsilon) * (offset + weight))`.
#[derive(Clone, Copy, Debug)]
pub struct Norm<'a> {
    /// A piece.
    pub residual: Buffer<'a>,
    /// Receives r.
    pub new_residual: Buffer<'a>,
    /// One row.
    pub weight: Buffer<'a>,
    /// The data's type, or fp32.
    pub weight_type: DataType,
    /// One row of the data's type.
    pub bias: Option<Buffer<'a>>,
    /// Added to the mean square.
    pub epsilon: f32,
    /// Added to each weight.
    pub weight_offset: f32,
    /// How y is stored in the call's output.
    pub quant: Quant<'a>,
}

/// One member's side of a collective.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// What to do.
    pub collective: Collective,
    /// The input's type.
    pub dtype: DataType,
    /// Who takes part.
    pub group: &'a Group,
    /// Tells apart layers of equal shape.
    pub tag: u32,
    /// Runs of contiguous elements in a piece: the norm's rows, or 1 where there is no axis.
    pub outer: usize,
    /// Elements in each run.
    pub inner: usize,
    /// This member's tensor.
    pub input: Buffer<'a>,
    /// Receives the result. No output may overlap another tensor of the call.
    pub output: Buffer<'a>,
    /// Present for `AllReduceRmsNorm` and for nothing else.
    pub norm: Option<Norm<'a>>,
    /// Whether a product replaces the input. [`Channel::run_gemm`](crate::Channel::run_gemm) sets it.
    pub has_product: bool,
}

impl<'a> Call<'a> {
    /// A call with tag 0 and nothing fused.
    #[inline]
    pub fn plain(
        collective: Collective,
        dtype: DataType,
        group: &'a Group,
        [outer, inner]: [usize; 2],
        input: Buffer<'a>,
        output: Buffer<'a>,
    ) -> Self {
        let (tag, norm, has_product) = (0, None, false);
        Self { collective, dtype, group, tag, outer, inner, input, output, norm, has_product }
    }

    /// The output that holds the sum, if there is one, in the input's type.
    pub(crate) fn sum(&self) -> Buffer<'a> {
        self.norm.map_or(self.output, |norm| norm.new_residual)
    }

    /// The elements in a piece, saturating.
    pub fn piece_elements(&self) -> usize {
        self.outer.saturating_mul(self.inner)
    }

    /// The bytes in a piece, saturating.
    pub fn piece_bytes(&self) -> usize {
        self.dtype.bytes(self.piece_elements())
    }

    pub(crate) fn fusion(&self) -> Fusion {
        let has_bias = self.norm.as_ref().is_some_and(|norm| norm.bias.is_some());
        Fusion { has_product: self.has_product, has_bias }
    }

    /// What all members must agree on.
    pub fn header(&self) -> Header {
        Header {
            collective: self.collective,
            fusion: self.fusion(),
            dtype: self.dtype,
            ranks: self.group.ranks().to_vec(),
            tag: self.tag,
            outer: self.outer as u64,
            inner: self.inner as u64,
        }
    }
}

/// The work around a collective that changes what members send.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fusion {
    /// As in [`Call`]. On a shared GPU, a product adds a step.
    pub has_product: bool,
    /// Whether the norm has a bias. In two-shot, each member adds it to its share for all.
    pub has_bias: bool,
}

/// What all members of a call must agree on. The fields are those of [`Call`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Header {
    pub collective: Collective,
    pub fusion: Fusion,
    pub dtype: DataType,
    pub ranks: Vec<u32>,
    pub tag: u32,
    pub outer: u64,
    pub inner: u64,
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { collective, fusion, dtype, ranks, tag, outer, inner } = self;
        let gemm = if fusion.has_product { "Gemm" } else { "" };
        let bias = if fusion.has_bias { ", with a bias" } else { "" };
        write!(
            f,
            "{gemm}{collective} of {outer} x {inner} {dtype} (group {ranks:?}, tag {tag}{bias})"
        )
    }
}
