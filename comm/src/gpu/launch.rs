//! Turns a call and its plan into a kernel's parameters, and launches it.

use mdtrt_kernels::{
    Alignment, Combine, Element, Kernel, LINE_BYTES, NormParameter, NormParams, PiecesParams,
    QuantKind, Region, Route, VECTOR_BYTES, Variant,
};

use super::cuda::{Grid, Module};
use super::plan::Plan;
use crate::{Call, CallLayout, DataType, Error, Norm, NormKind, Operand, ReduceOp, Result, Stream};

/// A kernel counts its call only after these, and a fault's report waits about a millisecond for that.
const MOST_QUICK_POLLS: u32 = 256;

/// A call's kernel, grid and parameters, which serve for its tensors at any address.
pub(super) struct Launch {
    params: Params,
    grid: Grid,
    /// For tensors at any address, and for those that are aligned.
    kernels: [Kernel; 2],
}

enum Params {
    Pieces(PiecesParams),
    Norm(NormParams),
}

impl Launch {
    /// `plan` is made for `layout`, and `route` says where its slots go.
    pub fn new(layout: &CallLayout, plan: &Plan, route: Route) -> Result<Self> {
        // An empty norm only has its header to send, as any empty call.
        match layout.desc.fusion.norm.as_ref().filter(|_| layout.piece_bytes() > 0) {
            Some(norm) => Ok(Self::of_norm(norm_params(layout, norm, plan, route)?, layout, plan)),
            None => Ok(Self::of_pieces(pieces_params(layout, route), plan)),
        }
    }

    /// Sends the header of `layout`, and no data. `plan` is that of an empty call.
    pub fn header_only(layout: &CallLayout, plan: &Plan, route: Route) -> Self {
        Self::of_pieces(PiecesParams { bytes: 0, ..pieces_params(layout, route) }, plan)
    }

    fn of_pieces(params: PiecesParams, plan: &Plan) -> Self {
        let (runs, bytes) = (params.input.run | params.output.run, params.bytes);
        let is_short = bytes.saturating_mul(params.route.members.into()) >> 32 == 0;
        let is_float = matches!(params.element, Element::Fp32 | Element::Fp16 | Element::Bf16);
        let is_usual =
            params.combine == Combine::Keep || (params.combine == Combine::Sum && is_float);
        let kernels = kernels(
            |alignment| Variant::Pieces { two_shot: plan.two_shot, alignment },
            is_aligned(runs | bytes) && (runs == 0 || is_short),
            is_usual.then_some(&params.route),
        );
        Self { params: Params::Pieces(params), grid: plan.grid, kernels }
    }

    fn of_norm(params: NormParams, layout: &CallLayout, plan: &Plan) -> Self {
        let (element, two_shot) = (element(layout.desc.dtype), plan.two_shot);
        let has = |operand| layout.desc.has(operand);
        let is_modulated = params.is_centred | params.weight.is_per_batch != 0
            || has(Operand::Shift)
            || has(Operand::Gate);
        let variant = |alignment| Variant::Norm { is_modulated, element, two_shot, alignment };
        let pass_lines = plan.grid.blocks * plan.grid.block_warps * plan.tile_lines;
        let is_usual = params.row_lines <= pass_lines && (two_shot || plan.rounds == 1);
        let kernels =
            kernels(variant, is_aligned(params.row_bytes), is_usual.then_some(&params.route));
        Self { params: Params::Norm(params), grid: plan.grid, kernels }
    }

    pub fn route_mut(&mut self) -> &mut Route {
        match &mut self.params {
            Params::Pieces(PiecesParams { route, .. }) | Params::Norm(NormParams { route, .. }) => {
                route
            }
        }
    }

    /// Queues the kernel on the tensors of `call`.
    ///
    /// # Safety
    /// The module's context must be current. `call` must have an x, and the layout that this was
    /// made for. The route's addresses must serve the plan's warps until the kernel has run.
    pub unsafe fn queue(&mut self, module: &Module, call: &Call, stream: Stream) -> Result<()> {
        let kernel = |are_aligned| self.kernels[usize::from(are_aligned)];
        // SAFETY: the caller's promise, and the kernels and the grid were chosen for these parameters.
        unsafe {
            match &mut self.params {
                Params::Pieces(params) => {
                    module.launch(kernel(bind_pieces(params, call)), params, self.grid, stream)
                }
                Params::Norm(params) => {
                    module.launch(kernel(bind_norm(params, call)), params, self.grid, stream)
                }
            }
        }
    }
}

/// A `variant`'s kernels for tensors at any address, and at aligned ones. `tunable` is the route of a
/// call that a tuned kernel could make.
fn kernels(
    variant: impl Fn(Alignment) -> Variant,
    has_whole_vectors: bool,
    tunable: Option<&Route>,
) -> [Kernel; 2] {
    let general = |alignment| Kernel::of(variant(alignment));
    let tuned = |route: &Route| {
        let Route { members, lines_per_rank, writes_once, last_slots, .. } = *route;
        let is_ascending = route.mailbox_slot[..(members * lines_per_rank) as usize].is_sorted();
        let is_usual = is_ascending && writes_once | last_slots == 0;
        Kernel::find(variant(Alignment::Tuned { members, lines_per_rank })).filter(|_| is_usual)
    };
    let aligned = match has_whole_vectors {
        true => tunable.and_then(tuned).unwrap_or_else(|| general(Alignment::Vectors)),
        false => general(Alignment::None),
    };
    [general(Alignment::None), aligned]
}

/// Puts the addresses of `call` in `params`, and returns whether they are all aligned.
fn bind_pieces(params: &mut PiecesParams, call: &Call) -> bool {
    params.input.address = call.address(Operand::X);
    params.output.address = call.address(Operand::Y);
    is_aligned(params.input.address | params.output.address)
}

/// The same for a call with a norm.
fn bind_norm(params: &mut NormParams, call: &Call) -> bool {
    let mut all = 0;
    let mut in_vectors = |operand| {
        all |= call.address(operand);
        call.address(operand)
    };
    params.input = in_vectors(Operand::X);
    params.residual = in_vectors(Operand::Residual);
    params.weight.address = in_vectors(Operand::Weight);
    params.shift.address = in_vectors(Operand::Shift);
    params.gate.address = in_vectors(Operand::Gate);
    params.bias = in_vectors(Operand::Bias);
    params.output = in_vectors(Operand::Y);
    params.new_residual = in_vectors(Operand::NewResidual);
    params.scale = call.address(Operand::Scale);
    params.block_scales = call.address(Operand::BlockScales);
    is_aligned(all) && params.scale.is_multiple_of(4)
}

pub(super) fn poison_word(dtype: DataType) -> u32 {
    u32::from_ne_bytes([dtype.poison_byte(); 4])
}

/// Where the pieces of a call's input and of its output lie, from address 0.
pub(super) fn regions(layout: &CallLayout) -> [Region; 2] {
    layout.full_runs().map(|run| match run.map(|run| run as u64) {
        None => Region::default(),
        Some(run) if run >= layout.piece_bytes() as u64 || layout.piece_bytes() == 0 => {
            Region { piece_stride: run, ..Region::default() }
        }
        Some(run) => Region {
            piece_stride: run,
            run,
            run_stride: run * layout.group.size() as u64,
            run_inverse: (u64::MAX / run).wrapping_add(1),
            ..Region::default()
        },
    })
}

/// All but the addresses.
fn pieces_params(layout: &CallLayout, route: Route) -> PiecesParams {
    let collective = layout.desc.collective;
    let slots_at =
        |position: u32| ((1 << route.lines_per_rank) - 1) << (position * route.lines_per_rank);
    let slots_of = |rank| slots_at(layout.group.position(rank).expect("a checked root") as u32);
    let (own, all) = (slots_at(route.position), (1 << (route.members * route.lines_per_rank)) - 1);
    let senders = collective.sole_sender().map_or(all, slots_of);
    let receivers = collective.sole_receiver().map_or(all, slots_of);
    let [input, output] = regions(layout);
    PiecesParams {
        route,
        input,
        output,
        bytes: layout.piece_bytes() as u64,
        senders,
        receivers,
        stored_slots: match collective.reduce_op() {
            _ if !layout.desc.has(Operand::Y) => 0,
            Some(_) => own,
            None => senders,
        },
        element: element(layout.desc.dtype),
        combine: collective.reduce_op().map_or(Combine::Keep, combine),
    }
}

/// All but the addresses.
fn norm_params(layout: &CallLayout, norm: &Norm, plan: &Plan, route: Route) -> Result<NormParams> {
    let row_bytes = layout.run_bytes() as u64;
    let row_lines = i32::try_from(row_bytes.div_ceil(LINE_BYTES.into()))
        .map_err(|_| Error::invalid("the norm's last axis must be shorter than 1 TiB"))?;
    let parameter = |operand| NormParameter {
        address: 0,
        is_wide: (layout.desc.has(operand) && layout.desc.dtype_of(operand) != layout.desc.dtype)
            .into(),
        is_per_batch: layout.batch_rows(operand).is_some().into(),
    };
    let [weight, shift, gate] = [Operand::Weight, Operand::Shift, Operand::Gate].map(parameter);
    let has_batch = weight.is_per_batch | shift.is_per_batch | gate.is_per_batch;
    let is_usual = has_batch | weight.is_wide | shift.is_wide == 0
        && !layout.desc.has(Operand::Gate)
        && norm.quant != QuantKind::Nvfp4
        && plan.grid.blocks == plan.grid.cluster_blocks;
    let line_elements = LINE_BYTES as usize / layout.desc.dtype.bytes(1);
    let last_line_elements = ((layout.inner - 1) % line_elements + 1) as f32;
    Ok(NormParams {
        route,
        rows: layout.outer as u64,
        row_bytes,
        row_lines: row_lines as u32,
        tile_lines: plan.tile_lines,
        pass_rows: plan.pass_rows,
        row_lines_inverse: (1u32 << 16).div_ceil(row_lines as u32),
        is_cluster: (plan.grid.cluster_blocks > 1).into(),
        rotations: plan.rotations(row_bytes),
        weight,
        shift,
        gate,
        has_batch,
        quick_polls: if is_usual { route.eager_polls.min(MOST_QUICK_POLLS) } else { 0 },
        batch_rows: { layout.desc.local.per_batch }
            .find_map(|it| layout.batch_rows(it))
            .unwrap_or(layout.outer) as u64,
        is_centred: (norm.kind == NormKind::Layer).into(),
        last_line_elements,
        inverse_last_line: last_line_elements.recip(),
        quant: norm.quant,
        inverse_hidden: (1.0 / layout.inner as f64) as f32,
        epsilon: norm.epsilon.get(),
        weight_offset: norm.weight_offset.get(),
        ..NormParams::default()
    })
}

fn is_aligned(bits: u64) -> bool {
    bits.is_multiple_of(VECTOR_BYTES.into())
}

pub(super) fn element(dtype: DataType) -> Element {
    match dtype {
        DataType::Fp32 => Element::Fp32,
        DataType::Fp16 => Element::Fp16,
        DataType::Bf16 => Element::Bf16,
        DataType::Int32 => Element::Int32,
        DataType::Int64 => Element::Int64,
        // All but the first only move.
        DataType::Int8 | DataType::Bool | DataType::Uint8 | DataType::Fp8 | DataType::Fp4 => {
            Element::Int8
        }
    }
}

pub(super) fn combine(op: ReduceOp) -> Combine {
    match op {
        ReduceOp::Sum => Combine::Sum,
        ReduceOp::Prod => Combine::Prod,
        ReduceOp::Min => Combine::Min,
        ReduceOp::Max => Combine::Max,
        ReduceOp::Avg => Combine::Avg,
    }
}
