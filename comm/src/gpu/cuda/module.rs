//! The embedded kernels, loaded once for each context.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::CUfunction_attribute::{
    CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, CU_FUNC_ATTRIBUTE_PTX_VERSION,
    CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
};
use cudarc::driver::sys::{self, CUlaunchAttributeID};
use mdtrt_kernels::{BLOCK_WARPS, CUDA_MAJOR, Kernel, LANES, variants};

use super::{CudaContext, driver};
use crate::{Error, Result, Stream, lock};

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub blocks: u32,
    /// Copies of those blocks, told apart by `blockIdx.y`.
    pub height: u32,
    pub block_warps: u32,
    pub cluster_blocks: u32,
}

struct Function {
    raw: sys::CUfunction,
    shared_bytes: u32,
}

/// Lives as long as its context, so a graph never outlives the kernels that it holds.
pub(crate) struct Module {
    context: CudaContext,
    functions: Vec<Function>,
    /// The shared memory of every block. Kernels that use less are padded to it, or the driver
    /// would set a multiprocessor up differently for them, in spite of [`carveout`].
    shared_bytes: u32,
    /// Whether the code that the driver picked has clusters and dependent launch.
    pub has_clusters: bool,
    /// The warps of any of these kernels that one multiprocessor holds at once.
    pub resident_warps: u32,
}

// SAFETY: any thread may launch a function.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    pub fn of(context: CudaContext) -> Result<Arc<Self>> {
        static LOADED: Mutex<Vec<Arc<Module>>> = Mutex::new(Vec::new());
        let mut loaded = lock(&LOADED);
        if let Some(module) = loaded.iter().find(|module| module.context == context) {
            return Ok(module.clone());
        }
        let module = Arc::new(context.with_relaxed_capture(|| Self::load(context))?);
        loaded.push(module.clone());
        Ok(module)
    }

    fn load(context: CudaContext) -> Result<Self> {
        let mut module = null_mut();
        // SAFETY: the image is a static fatbin.
        unsafe { driver!(cuModuleLoadData(&mut module, mdtrt_kernels::image().as_ptr().cast())) }
            .map_err(explain_load_failure)?;

        let carveout = carveout(context)?;
        let mut loaded = Self {
            context,
            functions: Vec::new(),
            shared_bytes: 0,
            has_clusters: true,
            resident_warps: u32::MAX,
        };
        for variant in variants() {
            let symbol = CString::new(variant.entry_point().symbol).expect("symbols hold no NUL");
            let (mut function, mut version, mut shared, mut blocks) = (null_mut(), 0, 0, 0);
            let (ptx, size) = (CU_FUNC_ATTRIBUTE_PTX_VERSION, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
            let split = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
            let threads = (BLOCK_WARPS * LANES) as i32;
            // SAFETY: the handles are the driver's own, and it writes one value per call. Asking
            // also loads each function now: a lazy load would wait for peers' spinning kernels.
            unsafe {
                driver!(cuModuleGetFunction(&mut function, module, symbol.as_ptr()))?;
                driver!(cuFuncGetAttribute(&mut version, ptx, function))?;
                driver!(cuFuncGetAttribute(&mut shared, size, function))?;
                driver!(cuFuncSetAttribute(function, split, carveout))?;
                driver!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    &mut blocks,
                    function,
                    threads,
                    0
                ))?;
            }
            loaded.functions.push(Function { raw: function, shared_bytes: shared as u32 });
            loaded.shared_bytes = loaded.shared_bytes.max(shared as u32);
            loaded.has_clusters &= version >= 90;
            loaded.resident_warps = loaded.resident_warps.min(blocks as u32 * BLOCK_WARPS);
        }
        Ok(loaded)
    }

    pub fn context(&self) -> CudaContext {
        self.context
    }

    /// Queues `kernel`.
    ///
    /// # Safety
    /// The module's context must be current. `params` must be of the kernel's type and suit `grid`,
    /// and every address in them must stay valid until it has run.
    pub unsafe fn launch<Params>(
        &self,
        kernel: Kernel,
        params: &Params,
        grid: Grid,
        stream: Stream,
    ) -> Result<()> {
        let attribute = |id, words: [u32; 3]| {
            let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
            let [x, y, z] = words;
            // Both attributes start with plain integers, which this member overlays.
            value.clusterDim = sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x, y, z };
            sys::CUlaunchAttribute { id, pad: [0; 4], value }
        };
        let mut attributes = [
            attribute(
                CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                [1, 0, 0],
            ),
            attribute(
                CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                [grid.cluster_blocks, 1, 1],
            ),
        ];
        let function = &self.functions[kernel.index()];
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks,
            gridDimY: grid.height,
            gridDimZ: 1,
            blockDimX: grid.block_warps * LANES,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes - function.shared_bytes,
            hStream: stream.raw().cast(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: u32::from(self.has_clusters) + u32::from(grid.cluster_blocks > 1),
        };
        let mut argument = std::ptr::from_ref(params).cast_mut().cast();
        // SAFETY: the caller's promise. The driver copies the parameters.
        unsafe { driver!(cuLaunchKernelEx(&config, function.raw, &mut argument, null_mut())) }
    }
}

/// The percentage of a multiprocessor's shared memory that every kernel asks for. The driver would
/// choose one for each block size, and a multiprocessor must be idle to change it: so a waiting
/// kernel could keep out another channel's.
fn carveout(context: CudaContext) -> Result<i32> {
    /// Enough for as many blocks as can be resident.
    const BYTES: i32 = 48 << 10;
    let all = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR;
    Ok(100 * BYTES / context.device()?.attribute(all)?.max(BYTES))
}

fn explain_load_failure(error: Error) -> Error {
    let mut version = 0;
    // SAFETY: the driver is open, and writes one integer.
    let asked = unsafe { driver!(cuDriverGetVersion(&mut version)) };
    let major = version / 1000;
    Error::environment(if asked.is_ok() && major < CUDA_MAJOR {
        format!(
            "{error}; this mdtrt was built with CUDA {CUDA_MAJOR}, but the driver is for CUDA \
             {major}: update the driver, or rebuild with CUDACXX set to CUDA {major}'s nvcc"
        )
    } else {
        format!(
            "{error}; mdtrt's kernels need compute capability 8.0 or later, and a build for this \
             GPU: rebuild without CUDAARCHS, with an nvcc no newer than the driver"
        )
    })
}
