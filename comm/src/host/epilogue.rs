//! What follows a sum on the CPU: the bias, the gate, the residual, the norm and quantising.

use std::ops::{Add, Mul};

use super::numbers::{E2M1, E4M3, load, maximum, store};
use super::{bytes, bytes_mut};
use crate::{Call, NVFP4_BLOCK, Norm, NormKind, Operand, QuantKind};

/// `sums` is the call's result, which holds the rounded sum.
pub(super) fn run(call: &Call, sums: &mut [u8]) {
    let (dtype, fusion) = (call.desc.dtype, call.desc.fusion);
    if sums.is_empty() || !fusion.is_some() {
        return;
    }
    for (row, sum) in sums.chunks_exact_mut(call.run_bytes()).enumerate() {
        let mut apply = |operand, combine: fn(f32, f32) -> f32| {
            if call.desc.has(operand) {
                let pairs = load(dtype, sum).into_iter().zip(values(call, operand, row));
                store(dtype, &Vec::from_iter(pairs.map(|(a, b)| combine(a, b))), sum);
            }
        };
        apply(Operand::Bias, f32::add);
        apply(Operand::Gate, f32::mul);
        apply(Operand::Residual, f32::add);
        if let Some(norm) = &fusion.norm {
            write_output(call, row, &normalise(call, norm, row, load(dtype, sum)));
        }
    }
}

/// The values of an input that go with `row`.
fn values(call: &Call, operand: Operand, row: usize) -> Vec<f32> {
    // SAFETY: the buffer is host memory, and no output of a call overlaps it.
    let part = unsafe { bytes(call.row(operand, row)) };
    load(call.desc.dtype_of(operand), part)
}

/// One row of y, rounded to the type of x.
fn normalise(call: &Call, norm: &Norm, row: usize, mut r: Vec<f32>) -> Vec<u8> {
    let average =
        |term: &dyn Fn(f64) -> f64| r.iter().map(|&r| term(r.into())).sum::<f64>() / r.len() as f64;
    let mean = if norm.kind == NormKind::Layer { average(&|r| r) } else { 0.0 };
    let variance = average(&|r| (r - mean).powi(2));
    let inverse = (variance + f64::from(norm.epsilon.get())).sqrt().recip() as f32;
    for (value, weight) in r.iter_mut().zip(values(call, Operand::Weight, row)) {
        *value =
            ((f64::from(*value) - mean) as f32 * inverse) * (norm.weight_offset.get() + weight);
    }
    r.iter_mut().zip(values(call, Operand::Shift, row)).for_each(|(value, shift)| *value += shift);
    let mut y = vec![0; call.run_bytes()];
    store(call.desc.dtype, &r, &mut y);
    y
}

fn write_output(call: &Call, row: usize, y: &[u8]) {
    // SAFETY: these are outputs in host memory, which overlap no other tensor.
    let [output, block_scales] =
        [Operand::Y, Operand::BlockScales].map(|it| unsafe { bytes_mut(call.row(it, row)) });
    let widened = || (load(call.desc.dtype, y), values(call, Operand::Scale, row)[0]);
    match call.desc.fusion.quant() {
        QuantKind::None => output.copy_from_slice(y),
        QuantKind::Fp8 => {
            let (y, scale) = widened();
            output.iter_mut().zip(y).for_each(|(code, y)| *code = E4M3.round(y / scale).0);
        }
        QuantKind::Nvfp4 => {
            let (y, scale) = widened();
            quantise_nvfp4(&y, scale, output, block_scales);
        }
    }
}

fn quantise_nvfp4(y: &[f32], scale: f32, output: &mut [u8], block_scales: &mut [u8]) {
    let blocks = y.chunks(NVFP4_BLOCK).zip(output.chunks_mut(NVFP4_BLOCK / 2));
    for ((block, packed), block_scale) in blocks.zip(block_scales) {
        let peak = block.iter().map(|y| y.abs()).fold(0.0, maximum);
        let (code, b) = E4M3.round(peak / E2M1.max / scale);
        *block_scale = code;
        let nibble =
            |y: f32| if b == 0.0 || b.is_nan() { 0 } else { E2M1.round(y / (b * scale)).0 };
        for (byte, pair) in packed.iter_mut().zip(block.chunks(2)) {
            *byte = nibble(pair[0]) | nibble(pair[1]) << 4;
        }
    }
}
