//! Lays a small call out in the staging buffer, with the guard's record as each piece's trailer.

use half::{bf16, f16};
use mdtrt_kernels::{GuardParams, StagedPieces, TRAILER_ELEMENTS, VECTOR_BYTES};

use super::schedule::{Reduction, Scheduler, Sink, Step, Transfer};
use crate::{Call, Collective, DataType, Operand, ReduceOp, Result};

/// Beyond this, one block takes longer to copy a tensor than NCCL to gather the records.
const MOST_BYTES: usize = 128 << 10;
/// Every type counts this far exactly.
const MOST_MEMBERS: usize = 64;

/// Fills in the staged pieces of `params`, if `call` is one that can carry trailers. That depends
/// only on what members agree on.
pub(super) fn lay_out(params: &mut GuardParams, call: &Call, scheduler: &Scheduler) {
    let (desc, members) = (&call.desc, scheduler.members);
    let count = |is_full| if is_full { members } else { 1 };
    let is_small =
        call.piece_bytes().saturating_mul(count(desc.collective.has_axis())) <= MOST_BYTES;
    // With a root, not all hear from all. A GEMM's x comes after the guard's first kernel.
    let has_room = desc.collective.root().is_none()
        && !desc.fusion.has_gemm
        && desc.collective.reduce_op().is_none_or(|op| op == ReduceOp::Sum);
    let is_in_order = !call.is_strided() && call.group.is_ascending();
    if !(is_small && has_room && is_in_order && members <= MOST_MEMBERS) {
        return;
    }
    let dtype = if desc.collective.reduce_op().is_some() { desc.dtype } else { DataType::Int8 };
    let terms = if desc.collective.reduce_op().is_some() { members } else { 1 };
    params.element_bytes = dtype.bytes(1) as u32;
    params.piece_bytes = call.piece_bytes() as u32;
    params.piece_stride =
        params.piece_bytes.next_multiple_of(VECTOR_BYTES) + TRAILER_ELEMENTS * params.element_bytes;
    let staging = &scheduler.staging;
    params.sent = StagedPieces {
        tensor: call.address(Operand::X),
        staged: staging.start,
        one: bits_of(1, dtype),
        count: count(desc.collective.splits_input()) as u32,
    };
    params.received = StagedPieces {
        // What follows a sum reads it where it lies.
        tensor: if desc.fusion.is_some() { 0 } else { call.address(Operand::Y) },
        staged: staging.start.midpoint(staging.end),
        one: bits_of(terms, dtype),
        count: count(desc.collective.joins_output()) as u32,
    };
}

/// The steps of a call that has been laid out.
pub(super) fn exchange(params: &GuardParams, call: &Call, sink: Sink) -> Result<()> {
    let (from, to, bytes) =
        (params.sent.staged, params.received.staged, params.piece_stride as usize);
    let transfer = Transfer { from, to, bytes };
    let sum = Reduction { dtype: call.desc.dtype, op: ReduceOp::Sum };
    match call.desc.collective {
        Collective::AllReduce(_) => sink(Step::AllReduce(transfer, sum)),
        Collective::ReduceScatter(_) => sink(Step::ReduceScatter(transfer, sum)),
        Collective::AllGather => sink(Step::AllGather(transfer)),
        Collective::AllToAll => sink(Step::AllToAll(transfer)),
        rooted => unreachable!("{rooted} is never laid out"),
    }
}

fn bits_of(number: usize, dtype: DataType) -> u64 {
    match dtype {
        DataType::Fp32 => (number as f32).to_bits().into(),
        DataType::Fp16 => f16::from_f32(number as f32).to_bits().into(),
        DataType::Bf16 => bf16::from_f32(number as f32).to_bits().into(),
        _ => number as u64,
    }
}
