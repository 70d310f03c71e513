//! Turns a call and its plan into a kernel's parameters, and launches it.

use mdtrt_kernels::{
    BLOCK_WARPS, Combine, CopyParams, Element, Encoding, Kernel, LINE_BYTES, NormParams,
    PiecesParams, Region, Route, VECTOR_BYTES, Variant,
};

use super::cuda::{Grid, Module};
use super::plan::Plan;
use crate::{Buffer, Call, DataType, Error, Norm, Quant, ReduceOp, Result, Stream};

/// Queues `call`. `route` says where the plan's slots go.
///
/// # Safety
/// The module's context must be current, `call` must be validated, `plan` must be made for it, and
/// the route's addresses must serve the plan's warps until the kernel has run.
pub(super) unsafe fn launch(
    module: &Module,
    call: &Call,
    plan: &Plan,
    route: Route,
    stream: Stream,
) -> Result<()> {
    let bytes = call.piece_bytes() as u64;
    // An empty norm only has its signature to send, as any empty call.
    if let Some(norm) = call.norm.as_ref().filter(|_| bytes > 0) {
        let params = &norm_params(call, norm, plan, route)?;
        let NormParams { input, residual, weight, bias, output, new_residual, scale, .. } = *params;
        let tensors = input | residual | weight | bias | output | new_residual;
        let covered = plan.grid.blocks * plan.grid.block_warps * plan.span_lines * LINE_BYTES;
        let variant = if !is_aligned(tensors | params.row_bytes) || scale % 4 != 0 {
            Variant::Unaligned
        } else if params.row_bytes == covered.into() && call.group.is_ascending() {
            Variant::Fixed
        } else {
            Variant::Aligned
        };
        let (element, two_shot) = (element(call.dtype), plan.two_shot);
        // SAFETY: the caller's promise, and the plan fits the parameters made from it.
        return unsafe {
            module.launch(Kernel::Norm { params, element, two_shot, variant }, plan.grid, stream)
        };
    }

    let params = &pieces_params(call, route);
    let is_simple = |region: Region| region.run == 0 && is_aligned(region.address | bytes);
    let are_simple = is_simple(params.input) && is_simple(params.output);
    let variant = if are_simple { Variant::Aligned } else { Variant::Unaligned };
    // SAFETY: as above.
    unsafe {
        module.launch(
            Kernel::Pieces { params, two_shot: plan.two_shot, variant },
            plan.grid,
            stream,
        )
    }
}

/// Queues a local copy of `pieces` pieces, which are not empty.
///
/// # Safety
/// The module's context must be current, and both regions must stay valid until the copy has run.
pub(super) unsafe fn copy(
    module: &Module,
    params: &CopyParams,
    pieces: usize,
    stream: Stream,
) -> Result<()> {
    /// Enough to fill any GPU.
    const MOST_BLOCKS: usize = 1024;
    let blocks = params.bytes.div_ceil((BLOCK_WARPS * LINE_BYTES).into());
    let blocks = blocks.min(MOST_BLOCKS.div_ceil(pieces) as u64) as u32;
    let grid = Grid { blocks, height: pieces as u32, block_warps: BLOCK_WARPS, cluster_blocks: 1 };
    // SAFETY: the caller's promise.
    unsafe { module.launch(Kernel::Copy(params), grid, stream) }
}

/// A route with no other member, for a call of `dtype`.
pub(super) fn local_route(dtype: DataType, plan: &Plan) -> Route {
    Route {
        members: 1,
        depth: plan.depth,
        first_slots: 1,
        poison: poison_word(dtype),
        ..Route::default()
    }
}

pub(super) fn poison_word(dtype: DataType) -> u32 {
    u32::from_ne_bytes([dtype.poison_byte(); 4])
}

/// Where the pieces of one of `call`'s tensors lie. Unless it `is_whole`, there is just one.
pub(super) fn region(call: &Call, buffer: Buffer, is_whole: bool) -> Region {
    let piece = Region { address: address(buffer), ..Region::default() };
    let run = run_bytes(call);
    match (is_whole, call.outer) {
        (false, _) => piece,
        (true, ..=1) => Region { piece_stride: run, ..piece },
        (true, _) => {
            Region { piece_stride: run, run, run_stride: run * call.group.size() as u64, ..piece }
        }
    }
}

fn pieces_params(call: &Call, route: Route) -> PiecesParams {
    let collective = call.collective;
    let slots_at = |position: u32| ((1 << route.depth) - 1) << (position * route.depth);
    let slots_of = |rank| slots_at(call.group.position(rank).expect("a validated root") as u32);
    let (own, all) = (slots_at(route.position), (1 << (route.members * route.depth)) - 1);
    let senders = collective.sole_sender().map_or(all, slots_of);
    let receivers = collective.sole_receiver().map_or(all, slots_of);
    PiecesParams {
        route,
        input: region(call, call.input, collective.splits_input()),
        output: region(call, call.output, collective.joins_output()),
        bytes: call.piece_bytes() as u64,
        sent_slots: if senders & own != 0 { receivers } else { 0 },
        received_slots: if receivers & own != 0 { senders } else { 0 },
        stored_slots: if collective.reduce_op().is_some() { own } else { senders },
        element: element(call.dtype),
        combine: collective.reduce_op().map_or(Combine::Keep, combine),
    }
}

fn norm_params(call: &Call, norm: &Norm, plan: &Plan, route: Route) -> Result<NormParams> {
    let row_bytes = run_bytes(call);
    let row_lines = i32::try_from(row_bytes.div_ceil(LINE_BYTES.into()))
        .map_err(|_| Error::invalid("the norm's last axis must be shorter than 1 TiB"))?;
    let (encoding, scale, block_scales) = match norm.quant {
        Quant::None => (Encoding::Plain, None, None),
        Quant::Fp8 { scale } => (Encoding::Fp8, Some(scale), None),
        Quant::Nvfp4 { scale, block_scales } => (Encoding::Nvfp4, Some(scale), Some(block_scales)),
    };
    Ok(NormParams {
        route,
        input: address(call.input),
        residual: address(norm.residual),
        weight: address(norm.weight),
        bias: norm.bias.map_or(0, address),
        scale: scale.map_or(0, address),
        output: address(call.output),
        new_residual: address(norm.new_residual),
        block_scales: block_scales.map_or(0, address),
        rows: call.outer as u64,
        row_bytes,
        row_lines: row_lines as u32,
        span_lines: plan.span_lines,
        turns: plan.turns(row_bytes),
        wide_weight: (norm.weight_type != call.dtype).into(),
        encoding,
        inverse_hidden: (1.0 / call.inner as f64) as f32,
        epsilon: norm.epsilon,
        weight_offset: norm.weight_offset,
    })
}

pub(super) fn address(buffer: Buffer) -> u64 {
    buffer.address().addr() as u64
}

pub(super) fn run_bytes(call: &Call) -> u64 {
    call.dtype.bytes(call.inner) as u64
}

fn is_aligned(bits: u64) -> bool {
    bits.is_multiple_of(VECTOR_BYTES.into())
}

fn element(dtype: DataType) -> Element {
    match dtype {
        DataType::Fp32 => Element::Fp32,
        DataType::Fp16 => Element::Fp16,
        DataType::Bf16 => Element::Bf16,
        DataType::Int32 => Element::Int32,
        DataType::Int64 => Element::Int64,
        // The last two only move.
        DataType::Int8 | DataType::Fp8 | DataType::Fp4 => Element::Int8,
    }
}

fn combine(op: ReduceOp) -> Combine {
    match op {
        ReduceOp::Sum => Combine::Sum,
        ReduceOp::Prod => Combine::Prod,
        ReduceOp::Min => Combine::Min,
        ReduceOp::Max => Combine::Max,
        ReduceOp::Avg => Combine::Avg,
    }
}
