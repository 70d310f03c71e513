//! The checks that let transports trust a call. They allocate only to refuse.

use arrayvec::ArrayVec;

use crate::{Buffer, Call, Collective, DataType, Error, Gemm, Norm, Quant, ReduceOp, Result};

/// One tensor of a call, and what the call says that it holds.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    name: &'static str,
    pub buffer: Buffer<'a>,
    pub dtype: DataType,
    elements: usize,
}

/// Room for every tensor of a product with a norm.
type Operands<'a> = ArrayVec<Operand<'a>, 12>;

fn elements(call: &Call, is_whole: bool) -> usize {
    call.piece_elements().saturating_mul(if is_whole { call.group.size() } else { 1 })
}

fn add_inputs<'a>(call: &Call<'a>, gemm: Option<&Gemm<'a>>, operands: &mut Operands<'a>) {
    let mut add =
        |name, buffer, dtype, elements| operands.push(Operand { name, buffer, dtype, elements });
    if let Some(gemm) = gemm {
        add("input a", gemm.a, gemm.dtype, call.outer.saturating_mul(gemm.depth));
        add("input w", gemm.w, gemm.dtype, call.inner.saturating_mul(gemm.depth));
        if let Some([of_a, of_w]) = gemm.scales {
            add("scale of a", of_a, DataType::Fp32, 1);
            add("scale of w", of_w, DataType::Fp32, 1);
        }
        if let Some(bias) = gemm.bias {
            add("bias", bias, call.dtype, call.inner);
        }
    } else {
        add("input", call.input, call.dtype, elements(call, call.collective.splits_input()));
    }
    let Some(norm) = &call.norm else { return };
    add("residual", norm.residual, call.dtype, call.piece_elements());
    add("weight", norm.weight, norm.weight_type, call.inner);
    if let Some(bias) = norm.bias {
        add("bias", bias, call.dtype, call.inner);
    }
    if let Quant::Fp8 { scale } | Quant::Nvfp4 { scale, .. } = norm.quant {
        add("scale", scale, DataType::Fp32, 1);
    }
}

fn add_outputs<'a>(call: &Call<'a>, operands: &mut Operands<'a>) {
    let mut add =
        |name, buffer, dtype, elements| operands.push(Operand { name, buffer, dtype, elements });
    let (dtype, block_scales) = match call.norm.map(|norm| norm.quant) {
        None | Some(Quant::None) => (call.dtype, None),
        Some(Quant::Fp8 { .. }) => (DataType::Fp8, None),
        Some(Quant::Nvfp4 { block_scales, .. }) => (DataType::Fp4, Some(block_scales)),
    };
    add("output", call.output, dtype, elements(call, call.collective.joins_output()));
    if let Some(norm) = &call.norm {
        add("new residual", norm.new_residual, call.dtype, call.piece_elements());
    }
    if let Some(scales) = block_scales {
        add("block scales", scales, DataType::Fp8, call.piece_elements() / Quant::NVFP4_BLOCK);
    }
}

pub(crate) fn outputs<'a>(call: &Call<'a>) -> Operands<'a> {
    let mut outputs = Operands::new();
    add_outputs(call, &mut outputs);
    outputs
}

/// Fails unless `call` is whole and consistent, and belongs on a channel of `members`.
pub(crate) fn validate(call: &Call, gemm: Option<&Gemm>, members: &[u32]) -> Result<()> {
    let Call { collective, group, .. } = *call;
    let refuse = |cause: String| Err(Error::invalid(cause).within(collective));
    collective.check_type(call.dtype)?;
    if group.members() != members {
        return refuse(format!("the group {:?} is not the channel's {members:?}", group.ranks()));
    }
    if collective.root().is_some_and(|root| group.position(root).is_none()) {
        return refuse(format!("the root is not in the group {:?}", group.ranks()));
    }
    match (&call.norm, collective == Collective::AllReduceRmsNorm) {
        (Some(norm), true) => check_norm(call, norm).or_else(refuse)?,
        (None, false) => {}
        _ => return refuse("a norm goes with AllReduceRmsNorm and with nothing else".into()),
    }
    if let Some(gemm) = gemm {
        Gemm::check_types(gemm.dtype, call.dtype)?;
        let sums = call.norm.is_some() || collective == Collective::AllReduce(ReduceOp::Sum);
        if !sums || gemm.scales.is_some() != (gemm.dtype == DataType::Fp8) {
            return refuse("a product goes before a sum, and has scales if it is of fp8".into());
        }
    }
    let mut operands = Operands::new();
    add_inputs(call, gemm, &mut operands);
    let input_count = operands.len();
    add_outputs(call, &mut operands);
    for Operand { name, buffer, dtype, elements } in &operands {
        let (has, needs) = (buffer.len(), dtype.bytes(*elements));
        if has != needs || needs > isize::MAX as usize {
            return refuse(format!(
                "the {name} has {has} bytes, but {elements} {dtype} values take {needs}"
            ));
        }
        if has > 0 && buffer.address().is_null() {
            return refuse(format!("the {name} is a null pointer"));
        }
    }
    for (index, output) in operands.iter().enumerate().skip(input_count) {
        if let Some(other) = operands[..index].iter().find(|it| it.buffer.overlaps(output.buffer)) {
            let (first, second) = (output.name, other.name);
            return refuse(format!("the {first} overlaps the {second}; give it its own memory"));
        }
    }
    Ok(())
}

fn check_norm(call: &Call, norm: &Norm) -> std::result::Result<(), String> {
    let (data, weight, block) = (call.dtype, norm.weight_type, Quant::NVFP4_BLOCK);
    if weight != data && weight != DataType::Fp32 {
        return Err(format!("the weight is {weight}; cast it to {data} or fp32"));
    }
    if matches!(norm.quant, Quant::Nvfp4 { .. }) && !call.inner.is_multiple_of(block) {
        return Err(format!("nvfp4 needs rows of a multiple of {block}, not {}", call.inner));
    }
    Ok(())
}
