//! What the manual says that each output holds, worked out one element at a time.

use mdtrt_comm::Collective::*;
use mdtrt_comm::{DataType, ReduceOp};

use crate::case::{Case, EPSILON, Parameter};
use crate::job::Transport;
use crate::numbers::*;

pub fn verify(
    case: &Case,
    transport: Transport,
    rank: u32,
    outputs: &[Vec<u8>],
) -> Result<(), String> {
    if case.is_chained {
        compare_bits("the token", DataType::Int32, (outputs.last().unwrap(), &[0; 4]))?;
    }
    if case.has_norm {
        return verify_norm(case, transport, rank, outputs);
    }
    let op = case.collective.reduce_op();
    // NCCL rounds each member's share of an average, and then each partial sum.
    let is_rough = transport == Transport::Nccl && op == Some(ReduceOp::Avg);
    let slack = 2.0 * case.group.len() as f32 * rounding(case.dtype);
    compare("y", case.dtype, (&outputs[0], &expected(case, rank)), |got, expected| {
        (op.is_some() && got.is_nan() && expected.is_nan())
            || (is_rough && (got - expected).abs() <= slack)
    })
}

/// For any collective but the norm.
pub fn expected(case: &Case, rank: u32) -> Vec<u8> {
    let (collective, n) = (case.collective, case.group.len());
    let me = case.group.iter().position(|&member| member == rank).unwrap();
    let (outer, inner) = case.dims.split_at(if case.has_axis() { case.axis_index() } else { 0 });
    let [outer, inner] = [outer, inner].map(|dims| dims.iter().product::<usize>());
    // An element's index in its piece says where it comes from, whichever axis joins the pieces.
    let split_run = inner;
    let joined = case.concat_axis.map(|axis| axis.rem_euclid(case.dims.len() as isize) as usize);
    let [outer, inner] = joined.map_or([outer, inner], |axis| {
        [&case.dims[..axis], &case.dims[axis..]].map(|dims| dims.iter().product())
    });
    let pieces = if collective.joins_output() { n } else { 1 };
    let runs = (0..outer).flat_map(|row| (0..pieces).map(move |piece| (row, piece)));
    let run = |(row, piece): (usize, usize)| {
        (0..inner).map(move |column| {
            let all = row * inner + column;
            let mine = (all / split_run * n + me) * split_run + all % split_run;
            match collective {
                ReduceToRoot(_, root) | GatherToRoot(root) if root != rank => 0,
                AllReduce(op) | ReduceToRoot(op, _) => reduce(case, op, all),
                ReduceScatter(op) => reduce(case, op, mine),
                AllGather | GatherToRoot(_) => case.x(case.group[piece], all),
                AllToAll => case.x(case.group[piece], mine),
                Broadcast(root) | Send(root) => case.x(root, all),
                ScatterFromRoot(root) => case.x(root, mine),
            }
        })
    };
    pack(case.dtype, runs.flat_map(run))
}

fn reduce(case: &Case, op: ReduceOp, index: usize) -> u64 {
    if case.dtype.is_float() {
        return narrow(case.dtype, reduce_floats(case, op, index));
    }
    let unused = 64 - 8 * case.dtype.bytes(1);
    let values = case.group.iter().map(|&rank| (case.x(rank, index) << unused) as i64 >> unused);
    let total = values.reduce(|a, b| match op {
        ReduceOp::Sum | ReduceOp::Avg => a.wrapping_add(b),
        ReduceOp::Prod => a.wrapping_mul(b),
        ReduceOp::Min => a.min(b),
        ReduceOp::Max => a.max(b),
    });
    total.unwrap() as u64
}

fn reduce_floats(case: &Case, op: ReduceOp, index: usize) -> f32 {
    let values = case.group.iter().map(|&rank| widen(case.dtype, case.x(rank, index)));
    let total = values.reduce(|a, b| match op {
        ReduceOp::Sum | ReduceOp::Avg => a + b,
        ReduceOp::Prod => a * b,
        _ if a.is_nan() || b.is_nan() => f32::NAN,
        ReduceOp::Min => std::cmp::min_by(a, b, f32::total_cmp),
        ReduceOp::Max => std::cmp::max_by(a, b, f32::total_cmp),
    });
    total.unwrap() / if op == ReduceOp::Avg { case.group.len() as f32 } else { 1.0 }
}

/// The new residual is exact, and y is within a rounding of fp64. Leaves a quantised y unchecked.
fn verify_norm(
    case: &Case,
    transport: Transport,
    rank: u32,
    outputs: &[Vec<u8>],
) -> Result<(), String> {
    let (dtype, hidden) = (case.dtype, *case.dims.last().unwrap());
    let round = |value| widen(dtype, narrow(dtype, value));
    let new_residual = |index| {
        let mut sum = round(reduce_floats(case, ReduceOp::Sum, index));
        if case.norm.has_bias {
            sum += widen(dtype, case.bias(rank, index % hidden));
        }
        if case.norm.has_gate {
            sum = round(sum) * case.parameter(Parameter::Gate, index);
        }
        round(round(sum) + widen(dtype, case.residual(rank, index)))
    };
    let r: Vec<_> = (0..case.dims.iter().product()).map(new_residual).collect();
    compare_bits("new residual", dtype, (&outputs[1], &encode(dtype, r.iter().copied())))?;
    verify_normalised(case, transport, &r, &outputs[0])
}

/// The part of that which follows the new residual, `r`.
pub fn verify_normalised(
    case: &Case,
    transport: Transport,
    r: &[f32],
    y: &[u8],
) -> Result<(), String> {
    if case.norm.quant.is_some() || r.is_empty() {
        return Ok(());
    }
    let (dtype, hidden) = (case.dtype, *case.dims.last().unwrap());
    // The GPU adds the squares in fp32, and the host in fp64.
    let tolerance =
        f64::from(rounding(dtype)) + [2e-6, 2.4e-7][(transport == Transport::Host) as usize];
    let in_fp32 = tolerance - f64::from(rounding(dtype));
    for (row, (r, y)) in r.chunks(hidden).zip(decode(dtype, y).chunks(hidden)).enumerate() {
        let average = |term: &dyn Fn(f64) -> f64| {
            r.iter().map(|&r| term(r.into())).sum::<f64>() / hidden as f64
        };
        let mean = if case.norm.is_layer_norm { average(&|r| r) } else { 0.0 };
        let variance = average(&|r| (r - mean).powi(2));
        let inverse = (variance + f64::from(EPSILON)).sqrt().recip();
        // A mean in fp32 is off by a few roundings of the values' size, however small y is.
        let mean_error = match case.norm.is_layer_norm {
            true => 4.0 * f64::from(rounding(DataType::Fp32)) * (mean.abs() + variance.sqrt()),
            false => 0.0,
        };
        for (column, (&r, &y)) in r.iter().zip(y).enumerate() {
            let parameter = |which| f64::from(case.parameter(which, row * hidden + column));
            let gain =
                inverse * (f64::from(case.norm.weight_offset) + parameter(Parameter::Weight));
            let shift = if case.norm.has_shift { parameter(Parameter::Shift) } else { 0.0 };
            let exact = (f64::from(r) - mean) * gain + shift;
            let slack = exact.abs() * tolerance + shift.abs() * in_fp32 + mean_error * gain.abs();
            if y.is_nan() || (f64::from(y) - exact).abs() > slack + 6e-8 {
                return Err(format!("y[{row}, {column}] is {y}, not {exact}"));
            }
        }
    }
    Ok(())
}

/// Checks quantised `outputs` exactly, given the `plain` y of the same inputs.
pub fn verify_quantised(case: &Case, plain: &[u8], outputs: &[Vec<u8>]) -> Result<(), String> {
    let (y, (format, scale)) = (decode(case.dtype, plain), case.norm.quant.unwrap());
    if format == DataType::Fp8 {
        let codes: Vec<_> = y.iter().map(|y| E4M3.code(y / scale)).collect();
        return compare_bits("y", format, (&outputs[0], &codes));
    }
    let (mut pairs, mut block_scales) = (Vec::new(), Vec::new());
    for block in y.chunks(16) {
        let code = E4M3.code(block.iter().map(|y| y.abs()).fold(0.0, f32::max) / 6.0 / scale);
        let nibble = |y| if code == 0 { 0 } else { E2M1.code(y / (E4M3.magnitude(code) * scale)) };
        pairs.extend(block.chunks(2).map(|pair| nibble(pair[0]) | nibble(pair[1]) << 4));
        block_scales.push(code);
    }
    compare_bits("block scales", DataType::Fp8, (&outputs[2], &block_scales))?;
    compare_bits("y (in pairs)", format, (&outputs[0], &pairs))
}
