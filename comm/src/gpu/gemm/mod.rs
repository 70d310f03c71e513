//! The matrix product, on a GPU.

mod cublas;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use cublas::{Algorithm, Cublas, Problem};
use mdtrt_kernels::{CopyParams, Region};

use super::cuda::{Context, Module, fill};
use super::launch::{address, copy};
use crate::{Buffer, Call, DataType, Error, Gemm, Result, Stream, lock};

/// What NVIDIA advises for its newest GPUs.
pub(super) const WORKSPACE_BYTES: usize = 32 << 20;
/// Bounds the cache of algorithms in a program that never stops finding new shapes.
const MOST_CACHED: usize = 1 << 16;

/// cuBLASLt in one context. Like a [`Module`], it lives as long as that.
pub(super) struct Multiplier {
    module: Arc<Module>,
    cublas: Cublas,
    capability: (i32, i32),
    /// From the heuristic, and never timed: a shape may first appear under capture.
    algorithms: Mutex<HashMap<Problem, Algorithm>>,
}

impl Multiplier {
    /// Runs within [`Context::aside`].
    pub fn of(module: &Arc<Module>) -> Result<Arc<Self>> {
        static MADE: Mutex<Vec<Arc<Multiplier>>> = Mutex::new(Vec::new());
        let (mut made, context): (_, Context) = (lock(&MADE), module.context());
        if let Some(multiplier) = made.iter().find(|it| it.module.context() == context) {
            return Ok(multiplier.clone());
        }
        let multiplier = Arc::new(Self {
            module: module.clone(),
            cublas: Cublas::find()?,
            capability: context.device()?.capability()?,
            algorithms: Mutex::default(),
        });
        made.push(multiplier.clone());
        Ok(multiplier)
    }

    /// Queues the product into `call`'s input, which is not empty.
    ///
    /// # Safety
    /// Runs within [`Context::aside`]. Both must be validated, and the input must be writable.
    /// `workspace` must have [`WORKSPACE_BYTES`] that only `stream` uses until this has run.
    pub unsafe fn queue(
        &self,
        gemm: &Gemm,
        call: &Call,
        workspace: u64,
        stream: Stream,
    ) -> Result<()> {
        let mut problem = self.problem(gemm, call)?;
        let with_bias = problem.adds_bias.then(|| self.algorithm(&problem, gemm).ok()).flatten();
        problem.adds_bias = with_bias.is_some();
        // Otherwise the product is added to rows of the bias, and may be rounded before that too.
        if let Some(bias) = gemm.bias.filter(|_| !problem.adds_bias) {
            let run = bias.len() as u64;
            let input = Region { address: address(bias), run, ..Region::default() };
            let output = Region { address: address(call.input), ..Region::default() };
            let params = CopyParams { input, output, bytes: call.input.len() as u64 };
            // SAFETY: with no stride, every run is read from the bias.
            unsafe { copy(&self.module, &params, 1, stream) }?;
        } else if gemm.depth == 0 {
            fill(call.input, 0, stream)?;
        }
        if gemm.depth == 0 {
            return Ok(());
        }
        let algorithm = with_bias.map_or_else(|| self.algorithm(&problem, gemm), Ok)?;
        let product = address(call.input);
        // SAFETY: the caller's promise, and the problem describes these tensors.
        unsafe { self.cublas.multiply(&problem, &algorithm, gemm, product, workspace, stream) }
    }

    fn problem(&self, gemm: &Gemm, call: &Call) -> Result<Problem> {
        let is_fp8 = gemm.dtype == DataType::Fp8;
        check_capability(gemm.dtype, self.capability)?;
        for scale in gemm.scales.into_iter().flatten() {
            alignment("a scale", scale, size_of::<f32>())?;
        }
        let needs = |dtype: DataType| if is_fp8 { 16 } else { dtype.bytes(1) };
        Ok(Problem {
            factors: gemm.dtype,
            product: call.dtype,
            sizes: [call.outer, gemm.depth, call.inner],
            alignments: [
                alignment("a", gemm.a, needs(gemm.dtype))?,
                alignment("w", gemm.w, needs(gemm.dtype))?,
                alignment("the output", call.input, needs(call.dtype))?,
            ],
            // An fp32 bias does not come with every type of factor.
            adds_bias: call.dtype != DataType::Fp32
                && gemm.depth > 0
                && gemm.bias.is_some_and(|bias| address(bias).is_multiple_of(16)),
        })
    }

    fn algorithm(&self, problem: &Problem, gemm: &Gemm) -> Result<Algorithm> {
        let mut algorithms = lock(&self.algorithms);
        if let Some(algorithm) = algorithms.get(problem) {
            return Ok(*algorithm);
        }
        let algorithm = self.cublas.choose(problem, gemm).map_err(|error| {
            let (Problem { factors, product, .. }, [m, k, h]) = (problem, problem.sizes);
            error.within(format_args!("{factors} [{m}, {k}] times [{h}, {k}] to {product}"))
        })?;
        if algorithms.len() == MOST_CACHED {
            algorithms.clear();
        }
        algorithms.insert(*problem, algorithm);
        Ok(algorithm)
    }
}

fn check_capability(factors: DataType, (major, minor): (i32, i32)) -> Result<()> {
    if factors != DataType::Fp8 || (major, minor) >= (8, 9) {
        return Ok(());
    }
    Err(Error::environment(format!(
        "an FP8 product needs a GPU of sm_89 or later, and this is sm_{major}{minor}; give a and w \
         in fp16 or bf16"
    )))
}

/// The buffer's alignment, as far as cuBLASLt cares. It must be at least `needs` bytes.
fn alignment(name: &str, buffer: Buffer, needs: usize) -> Result<u32> {
    let has = address(buffer);
    if has.is_multiple_of(needs as u64) {
        return Ok(1 << (has | 256).trailing_zeros());
    }
    Err(Error::invalid(format!(
        "cuBLASLt cannot use {name} at {has:#x}; put it at a multiple of {needs} bytes"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_fp8_is_refused_and_only_before_sm_89() {
        let error = check_capability(DataType::Fp8, (8, 6)).unwrap_err().to_string();
        assert!(error.contains("sm_89 or later, and this is sm_86"), "{error}");
        check_capability(DataType::Bf16, (8, 0)).unwrap();
        for capability in [(8, 9), (9, 0), (12, 0)] {
            check_capability(DataType::Fp8, capability).unwrap();
        }
    }
}
