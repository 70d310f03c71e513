//! Turns a call and its plan into a kernel's parameters, and launches it.

use mdtrt_kernels::{
    BLOCK_WARPS, Combine, CopyParams, Element, Encoding, Kernel, LINE_BYTES, NormParams,
    PiecesParams, Region, Route, VECTOR_BYTES, Variant,
};

use super::cuda::{Grid, Module};
use super::plan::Plan;
use crate::{Buffer, Call, DataType, Error, Norm, Quant, ReduceOp, Result, Stream};

/// A call's kernel, grid and parameters, which serve for its tensors at any address.
pub(super) struct Launch {
    params: Params,
    grid: Grid,
    two_shot: bool,
    /// What the kernel may assume if the addresses are aligned.
    best_variant: Variant,
}

enum Params {
    Pieces(PiecesParams),
    Norm(NormParams, Element),
}

impl Launch {
    /// `plan` is made for `call`, and `route` says where its slots go.
    pub fn new(call: &Call, plan: &Plan, route: Route) -> Result<Self> {
        let bytes = call.piece_bytes() as u64;
        // An empty norm only has its signature to send, as any empty call.
        let (params, best_variant) = match call.norm.as_ref().filter(|_| bytes > 0) {
            Some(norm) => {
                let params = norm_params(call, norm, plan, route)?;
                let warps = plan.grid.blocks * plan.grid.block_warps;
                let is_covered = params.row_bytes == (warps * plan.span_lines * LINE_BYTES).into();
                let is_usual =
                    call.group.is_ascending() && route.writes_once | route.last_slots == 0;
                let variant = match is_aligned(params.row_bytes) {
                    true if is_covered && is_usual => Variant::Fixed,
                    true => Variant::Aligned,
                    false => Variant::Unaligned,
                };
                (Params::Norm(params, element(call.dtype)), variant)
            }
            None => {
                let params = pieces_params(call, route);
                let are_simple = params.input.run | params.output.run == 0 && is_aligned(bytes);
                let variant = if are_simple { Variant::Aligned } else { Variant::Unaligned };
                (Params::Pieces(params), variant)
            }
        };
        Ok(Self { params, grid: plan.grid, two_shot: plan.two_shot, best_variant })
    }

    pub fn route_mut(&mut self) -> &mut Route {
        match &mut self.params {
            Params::Pieces(PiecesParams { route, .. })
            | Params::Norm(NormParams { route, .. }, _) => route,
        }
    }

    /// Queues the kernel on the tensors of `call`.
    ///
    /// # Safety
    /// The module's context must be current. `call` must be validated, and its tensors must be like
    /// those that this was made for, unless they were empty. The route's addresses must serve the
    /// plan's warps until the kernel has run.
    pub unsafe fn queue(&mut self, module: &Module, call: &Call, stream: Stream) -> Result<()> {
        let Self { grid, two_shot, best_variant, .. } = *self;
        let variant = |are_aligned| if are_aligned { best_variant } else { Variant::Unaligned };
        let kernel = match &mut self.params {
            Params::Pieces(params) => {
                let variant = variant(place_pieces(params, call));
                Kernel::Pieces { params, two_shot, variant }
            }
            Params::Norm(params, element) => {
                let variant = variant(place_norm(params, call));
                Kernel::Norm { params, element: *element, two_shot, variant }
            }
        };
        // SAFETY: the caller's promise, and the plan fits the parameters made from it.
        unsafe { module.launch(kernel, grid, stream) }
    }
}

/// Puts the addresses of `call` in `params`, and returns whether they are all aligned.
fn place_pieces(params: &mut PiecesParams, call: &Call) -> bool {
    (params.input.address, params.output.address) = (address(call.input), address(call.output));
    is_aligned(params.input.address | params.output.address)
}

/// The same for a call with a norm.
fn place_norm(params: &mut NormParams, call: &Call) -> bool {
    let norm = call.norm.as_ref().expect("a call like the launch's own");
    params.input = address(call.input);
    params.residual = address(norm.residual);
    params.weight = address(norm.weight);
    params.bias = norm.bias.map_or(0, address);
    params.output = address(call.output);
    params.new_residual = address(norm.new_residual);
    (params.scale, params.block_scales) = match norm.quant {
        Quant::None => (0, 0),
        Quant::Fp8 { scale } => (address(scale), 0),
        Quant::Nvfp4 { scale, block_scales } => (address(scale), address(block_scales)),
    };
    let NormParams { input, residual, weight, bias, output, new_residual, scale, .. } = *params;
    is_aligned(input | residual | weight | bias | output | new_residual) && scale % 4 == 0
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

/// All but the addresses.
fn norm_params(call: &Call, norm: &Norm, plan: &Plan, route: Route) -> Result<NormParams> {
    let row_bytes = run_bytes(call);
    let row_lines = i32::try_from(row_bytes.div_ceil(LINE_BYTES.into()))
        .map_err(|_| Error::invalid("the norm's last axis must be shorter than 1 TiB"))?;
    let encoding = match norm.quant {
        Quant::None => Encoding::Plain,
        Quant::Fp8 { .. } => Encoding::Fp8,
        Quant::Nvfp4 { .. } => Encoding::Nvfp4,
    };
    Ok(NormParams {
        route,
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
        ..NormParams::default()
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
