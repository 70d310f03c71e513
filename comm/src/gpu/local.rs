//! Launches the kernels that talk to no other member.

use mdtrt_kernels::{BLOCK_WARPS, CopyParams, Kernel, LINE_BYTES, MapParams, Region, Variant};

use super::cuda::{Grid, Module};
use super::launch::element;
use crate::{Call, Operand, Result, Stream};

/// Queues a copy of `pieces` pieces, which are not empty.
///
/// # Safety
/// The module's context must be current, and both regions must stay valid until the copy has run.
pub(super) unsafe fn copy(
    module: &Module,
    params: &CopyParams,
    pieces: usize,
    stream: Stream,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { module.launch(Kernel::of(Variant::Copy), params, grid(params, pieces), stream) }
}

/// The same for a `variant` that computes on the way.
///
/// # Safety
/// As for [`copy`], and `variant` must take these parameters.
pub(super) unsafe fn map(
    module: &Module,
    variant: Variant,
    params: &MapParams,
    pieces: usize,
    stream: Stream,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { module.launch(Kernel::of(variant), params, grid(&params.regions, pieces), stream) }
}

/// Adds the bias of `call` to its y, unless it has none or its norm adds it.
///
/// # Safety
/// The module's context must be current.
pub(super) unsafe fn add_bias(module: &Module, call: &Call, stream: Stream) -> Result<()> {
    let (fusion, bytes) = (&call.desc.fusion, call.piece_bytes() as u64);
    if !fusion.has_bias || fusion.norm.is_some() || bytes == 0 {
        return Ok(());
    }
    // With no stride, every run is read from the bias.
    let input = Region { run: call.run_bytes() as u64, ..contiguous(call.address(Operand::Bias)) };
    let regions = CopyParams { input, output: contiguous(call.address(Operand::Y)), bytes };
    let params = MapParams { regions, element: element(call.desc.dtype), ..MapParams::default() };
    // SAFETY: the caller's promise, and the regions are the call's tensors.
    unsafe { map(module, Variant::Add, &params, 1, stream) }
}

pub(super) fn contiguous(address: u64) -> Region {
    Region { address, ..Region::default() }
}

fn grid(params: &CopyParams, pieces: usize) -> Grid {
    /// Enough to fill any GPU.
    const MOST_BLOCKS: usize = 1024;
    let blocks = params.bytes.div_ceil((BLOCK_WARPS * LINE_BYTES).into());
    let blocks = blocks.min(MOST_BLOCKS.div_ceil(pieces) as u64) as u32;
    Grid { blocks, height: pieces as u32, block_warps: BLOCK_WARPS, cluster_blocks: 1 }
}
