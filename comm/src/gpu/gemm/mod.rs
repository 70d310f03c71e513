//! The GEMM, on a GPU.

mod cublas;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

pub use cublas::installed_cublas;
use cublas::{Algorithm, Cublas, Problem};

use super::cuda::{CudaContext, Module, fill};
use crate::{Call, DataType, Error, Local, Operand, Result, Stream, lock};

/// What NVIDIA advises for its newest GPUs.
pub(super) const WORKSPACE_BYTES: usize = 32 << 20;
/// Bounds the cache of algorithms in a program that never stops finding new shapes.
const MOST_CACHED: usize = 1 << 16;

/// cuBLASLt in one context. Like a [`Module`], it lives as long as that.
pub(super) struct GemmRunner {
    module: Arc<Module>,
    cublas: Cublas,
    capability: (i32, i32),
    /// From the heuristic, and never timed: a shape may first appear under capture.
    algorithms: Mutex<HashMap<Problem, Algorithm>>,
}

impl GemmRunner {
    /// Runs within [`CudaContext::with_relaxed_capture`].
    pub fn of(module: &Arc<Module>) -> Result<Arc<Self>> {
        static MADE: Mutex<Vec<Arc<GemmRunner>>> = Mutex::new(Vec::new());
        let (mut made, context): (_, CudaContext) = (lock(&MADE), module.context());
        if let Some(runner) = made.iter().find(|it| it.module.context() == context) {
            return Ok(runner.clone());
        }
        let runner = Arc::new(Self {
            module: module.clone(),
            cublas: Cublas::find()?,
            capability: context.device()?.capability()?,
            algorithms: Mutex::default(),
        });
        made.push(runner.clone());
        Ok(runner)
    }

    /// Queues the GEMM of `call` into its x, which is not empty.
    ///
    /// # Safety
    /// Runs within [`CudaContext::with_relaxed_capture`]. `call` must have been given a writable x. `workspace` must
    /// have [`WORKSPACE_BYTES`] that only `stream` uses until this has run.
    pub unsafe fn queue(&self, call: &Call, workspace: u64, stream: Stream) -> Result<()> {
        let problem = self.problem(call)?;
        if call.desc.local.k == 0 {
            return fill(call.buffer(Operand::X), 0, stream);
        }
        let algorithm = self.algorithm(&problem, call)?;
        // SAFETY: the caller's promise, and the problem describes these tensors.
        unsafe { self.cublas.multiply(&problem, &algorithm, call, workspace, stream) }
    }

    fn problem(&self, call: &Call) -> Result<Problem> {
        let Local { gemm_type, k, .. } = call.desc.local;
        check_capability(gemm_type, self.capability)?;
        for scale in [Operand::AScale, Operand::WScale] {
            alignment(scale.name(), call.address(scale), size_of::<f32>())?;
        }
        let of = |name, operand| {
            let width = call.desc.dtype_of(operand).bytes(1);
            alignment(
                name,
                call.address(operand),
                if gemm_type == DataType::Fp8 { 16 } else { width },
            )
        };
        Ok(Problem {
            operand_type: gemm_type,
            result: call.desc.dtype,
            sizes: [call.outer, k as usize, call.inner],
            alignments: [of("a", Operand::A)?, of("w", Operand::W)?, of("the output", Operand::X)?],
        })
    }

    fn algorithm(&self, problem: &Problem, call: &Call) -> Result<Algorithm> {
        let mut algorithms = lock(&self.algorithms);
        if let Some(algorithm) = algorithms.get(problem) {
            return Ok(*algorithm);
        }
        let algorithm = self.cublas.choose(problem, call).map_err(|error| {
            let (Problem { operand_type, result, .. }, [m, k, h]) = (problem, problem.sizes);
            error.within(format_args!("{operand_type} [{m}, {k}] times [{h}, {k}] to {result}"))
        })?;
        if algorithms.len() == MOST_CACHED {
            algorithms.clear();
        }
        algorithms.insert(*problem, algorithm);
        Ok(algorithm)
    }
}

fn check_capability(operand_type: DataType, (major, minor): (i32, i32)) -> Result<()> {
    if operand_type != DataType::Fp8 || (major, minor) >= (8, 9) {
        return Ok(());
    }
    Err(Error::environment(format!(
        "an FP8 GEMM needs a GPU of sm_89 or later, and this is sm_{major}{minor}; give a and w \
         in fp16 or bf16"
    )))
}

/// An address's alignment, as far as cuBLASLt cares. It must be at least `needs` bytes.
fn alignment(name: &str, has: u64, needs: usize) -> Result<u32> {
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
