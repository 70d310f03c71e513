//! The CUDA driver, as a program that hosts the library uses it.

use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::CUstreamCaptureMode::{self, *};
use cudarc::driver::sys::{self, CUgraphNodeType};
use mdtrt_comm::Stream;

/// Calls a driver function that must succeed.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let status = cudarc::driver::sys::$function($($argument),*);
        assert!(status as u32 == 0, "{} failed: {status:?}", stringify!($function));
    }};
}
pub(crate) use driver;

pub const MAX_RANKS: usize = 8;

/// Streams that share one of the driver's queues wait for each other, so ranks would deadlock.
#[used]
#[unsafe(link_section = ".init_array")]
static WIDEN_QUEUES: extern "C" fn() = {
    extern "C" fn widen() {
        // SAFETY: this runs before `main`, so there is one thread.
        unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    }
    widen
};

pub fn gpu_count() -> usize {
    let mut count = 0;
    // SAFETY: the driver is called only if it is there, and writes one integer.
    unsafe {
        if sys::is_culib_present() && sys::cuInit(0) == sys::CUresult::CUDA_SUCCESS {
            driver!(cuDeviceGetCount(&mut count));
        }
    }
    count as usize
}

/// Makes the rank's GPU current on this thread, and gives the rank's two streams.
pub fn enter(rank: u32) -> [Stream; 2] {
    // Made in one go and kept, so that each stream has a queue to itself.
    static GPUS: [OnceLock<(usize, [[usize; 2]; MAX_RANKS])>; MAX_RANKS] =
        [const { OnceLock::new() }; MAX_RANKS];
    let ordinal = rank as usize % gpu_count();
    // SAFETY: the driver writes one handle per call, and none of them is ever released.
    unsafe {
        let (context, streams) = GPUS[ordinal].get_or_init(|| {
            let (mut device, mut context) = (0, null_mut());
            driver!(cuDeviceGet(&mut device, ordinal as i32));
            driver!(cuDevicePrimaryCtxRetain(&mut context, device));
            driver!(cuCtxSetCurrent(context));
            let pair = |()| [(); 2].map(|()| new_stream().raw() as usize);
            (context as usize, [(); MAX_RANKS].map(pair))
        });
        driver!(cuCtxSetCurrent(*context as sys::CUcontext));
        streams[rank as usize].map(|stream| Stream::new(stream as *mut _))
    }
}

/// Of the current context. It is never destroyed.
pub fn new_stream() -> Stream {
    let (mut stream, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
    // SAFETY: the driver writes one handle.
    unsafe {
        driver!(cuStreamCreate(&mut stream, flags));
        Stream::new(stream.cast())
    }
}

/// A stream of a new context on the first GPU, which is never destroyed.
pub fn foreign_stream() -> Stream {
    let (mut context, mut stream) = (null_mut(), null_mut());
    // SAFETY: the driver writes one handle per call.
    unsafe {
        driver!(cuCtxCreate_v3(&mut context, null_mut(), 0, 0, 0));
        driver!(cuStreamCreate(&mut stream, 0));
        driver!(cuCtxPopCurrent_v2(&mut context));
        Stream::new(stream.cast())
    }
}

/// Runs `work` while CUDA refuses the default stream, since a stream that waits for it is captured.
pub fn without_default_stream<T>(work: impl FnOnce() -> T) -> T {
    let mut stream = null_mut();
    // SAFETY: the driver writes one handle per call. `work` spoils the capture, so it gives no graph.
    unsafe {
        driver!(cuStreamCreate(&mut stream, 0));
        driver!(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
        let result = work();
        let _ = sys::cuStreamEndCapture(stream, &mut null_mut());
        driver!(cuStreamDestroy_v2(stream));
        result
    }
}

pub fn is_idle(stream: Stream) -> bool {
    // SAFETY: a `Stream` is valid.
    unsafe { sys::cuStreamQuery(stream.raw().cast()) == sys::CUresult::CUDA_SUCCESS }
}

pub fn synchronise(stream: Stream) {
    // SAFETY: a `Stream` is valid.
    unsafe { driver!(cuStreamSynchronize(stream.raw().cast())) };
}

/// The major compute capability of the current GPU.
pub fn generation() -> i32 {
    let (mut device, mut major) = (0, 0);
    let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    // SAFETY: the driver writes one integer per call.
    unsafe {
        driver!(cuCtxGetDevice(&mut device));
        driver!(cuDeviceGetAttribute(&mut major, attribute, device));
    }
    major
}

/// The bytes in use on the current GPU, by all processes.
pub fn used_memory() -> usize {
    let (mut free, mut total) = (0, 0);
    // SAFETY: the driver writes two integers.
    unsafe { driver!(cuMemGetInfo_v2(&mut free, &mut total)) };
    total - free
}

fn record(stream: Stream, mode: CUstreamCaptureMode, queue: impl FnOnce()) -> sys::CUgraph {
    let (raw, mut graph) = (stream.raw().cast(), null_mut());
    // SAFETY: a `Stream` is valid, and the driver writes one handle.
    unsafe {
        driver!(cuStreamBeginCapture_v2(raw, mode));
        // Later tests use this stream, so the capture must end.
        let queued = catch_unwind(AssertUnwindSafe(queue));
        driver!(cuStreamEndCapture(raw, &mut graph));
        queued.unwrap();
    }
    graph
}

/// In the order in which they were captured.
fn nodes(graph: sys::CUgraph) -> Vec<sys::CUgraphNode> {
    let (mut nodes, mut count) = ([null_mut(); 256], 256);
    // SAFETY: the driver writes at most `count` nodes.
    unsafe { driver!(cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count)) };
    nodes[..count].into()
}

/// The kernels that `queue` would run, by name, and its copies as `memcpy`. It is captured in the
/// global mode, so meanwhile no other thread may allocate, free or wait for the GPU.
pub fn trace(stream: Stream, queue: impl FnOnce()) -> Vec<String> {
    let graph = record(stream, CU_STREAM_CAPTURE_MODE_GLOBAL, queue);
    // SAFETY: the driver writes one value per call. Names are static.
    unsafe {
        let name = |&node: &sys::CUgraphNode| {
            let (mut kind, mut name) =
                (CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY, c"memcpy".as_ptr());
            driver!(cuGraphNodeGetType(node, &mut kind));
            if kind == CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL {
                let mut kernel: sys::CUDA_KERNEL_NODE_PARAMS = std::mem::zeroed();
                driver!(cuGraphKernelNodeGetParams_v2(node, &mut kernel));
                match kernel.func.is_null() {
                    true => driver!(cuKernelGetName(&mut name, kernel.kern)),
                    false => driver!(cuFuncGetName(&mut name, kernel.func)),
                }
            } else if kind != CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY {
                return None;
            }
            Some(CStr::from_ptr(name).to_string_lossy().into_owned())
        };
        let names = nodes(graph).iter().filter_map(name).collect();
        driver!(cuGraphDestroy(graph));
        names
    }
}

/// Making or dropping one may wait for every rank's kernels.
pub struct Graph(sys::CUgraphExec, Stream);

impl Graph {
    pub fn capture(stream: Stream, queue: impl FnOnce()) -> Self {
        Self::capture_short(stream, 0, queue)
    }

    /// Leaves out the last `dropped` pieces of work.
    pub fn capture_short(stream: Stream, dropped: usize, queue: impl FnOnce()) -> Self {
        let (raw, mut executable) = (stream.raw().cast(), null_mut());
        // As strict as the global mode, but not with the other ranks' threads.
        let graph = record(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, queue);
        // SAFETY: a `Stream` is valid, and the driver writes one handle.
        unsafe {
            if dropped > 0 {
                nodes(graph)
                    .iter()
                    .rev()
                    .take(dropped)
                    .for_each(|&it| driver!(cuGraphDestroyNode(it)));
            }
            driver!(cuGraphInstantiateWithFlags(&mut executable, graph, 0));
            driver!(cuGraphDestroy(graph));
            driver!(cuGraphUpload(executable, raw));
        }
        synchronise(stream);
        Self(executable, stream)
    }

    pub fn launch(&self) {
        // SAFETY: the graph is ours, and its tensors lie in an arena that is never freed.
        unsafe { driver!(cuGraphLaunch(self.0, self.1.raw().cast())) };
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours.
        let _ = unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}

/// Memory on the current GPU. Making or dropping it waits for every rank's kernels.
pub struct Allocation(pub u64);

impl Allocation {
    pub fn new(bytes: usize) -> Self {
        let mut address = 0;
        // SAFETY: the driver writes one address.
        unsafe { driver!(cuMemAlloc_v2(&mut address, bytes)) };
        Self(address)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours.
        let _ = unsafe { sys::cuMemFree_v2(self.0) };
    }
}
