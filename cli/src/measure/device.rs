//! A rank's memory, stream and clock, on a GPU or on the host. All of the command's CUDA is here.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream, result, sys};
use mdtrt_comm::{Buffer, Stream};

/// The timed runs, which follow one that lets the ranks fall into step.
const RUNS: usize = 5;

pub enum Device {
    Host,
    Gpu(Arc<CudaStream>),
}

pub enum Memory {
    Host(Vec<u8>),
    Gpu { stream: Arc<CudaStream>, address: u64, bytes: usize },
}

/// Work that is ready to run.
pub struct Graph(CudaGraph);

// SAFETY: a graph may be used from any thread, one at a time.
unsafe impl Send for Graph {}

impl Device {
    /// A new stream on this GPU. cudarc panics unless a driver has been found.
    pub fn gpu(ordinal: usize) -> Result<Self> {
        let stream = CudaContext::new(ordinal).and_then(|context| context.new_stream());
        let stream = stream.with_context(|| format!("cannot use GPU {ordinal}"))?;
        // The context must outlast NCCL's communicators, which are freed in the background.
        std::mem::forget(stream.context().clone());
        Ok(Self::Gpu(stream))
    }

    pub fn stream(&self) -> Stream {
        match self {
            Self::Host => Stream::DEFAULT,
            // SAFETY: a device outlives the ranks that run on it.
            Self::Gpu(stream) => unsafe { Stream::new(stream.cu_stream().cast()) },
        }
    }

    /// What a GPU has free.
    pub fn free_bytes(&self) -> Result<Option<u64>> {
        let Self::Gpu(stream) = self else { return Ok(None) };
        stream.context().bind_to_thread()?;
        Ok(Some(result::mem_get_info()?.0 as u64))
    }

    pub fn upload(&self, data: Vec<u8>) -> Result<Memory> {
        let Self::Gpu(stream) = self else { return Ok(Memory::Host(data)) };
        stream.context().bind_to_thread()?;
        let bytes = data.len();
        // SAFETY: the copy fills the allocation, and ends before `data` goes.
        unsafe {
            let address = result::malloc_sync(bytes)
                .with_context(|| format!("cannot allocate {bytes} bytes; try smaller sizes"))?;
            let memory = Memory::Gpu { stream: stream.clone(), address, bytes };
            result::memcpy_htod_async(address, &data, stream.cu_stream())?;
            stream.synchronize()?;
            Ok(memory)
        }
    }

    /// On a GPU, captures what `work` queues.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Option<Graph>> {
        let Self::Gpu(stream) = self else { return Ok(None) };
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let queued = work();
        // cudarc has no name for "no flags", and this one means nothing to a graph without memory.
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = stream.end_capture(flags);
        queued?;
        let graph = graph?.context("nothing was captured")?;
        graph.upload()?;
        stream.synchronize()?;
        Ok(Some(Graph(graph)))
    }

    /// The median seconds that `graph` takes, or on the host that `work` does.
    pub fn time(&self, graph: Option<&Graph>, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
        let mut times: Vec<f64> = if let (Self::Gpu(stream), Some(Graph(graph))) = (self, graph) {
            let replay = |_| {
                graph.launch()?;
                stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT))
            };
            let ends = (0..=RUNS).map(replay).collect::<Result<Vec<_>, _>>()?;
            stream.synchronize()?;
            let times = ends.windows(2).map(|pair| pair[0].elapsed_ms(&pair[1]));
            times.map(|time| Ok(f64::from(time?) / 1e3)).collect::<Result<_>>()?
        } else {
            let run = |_| work().map(|()| Instant::now());
            let ends = (0..=RUNS).map(run).collect::<Result<Vec<_>>>()?;
            ends.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64()).collect()
        };
        times.sort_by(f64::total_cmp);
        Ok(times[RUNS / 2])
    }
}

impl Memory {
    pub fn buffer(&mut self) -> Buffer<'_> {
        let (address, bytes) = match self {
            Self::Host(data) => (data.as_mut_ptr().cast(), data.len()),
            Self::Gpu { address, bytes, .. } => (*address as *mut c_void, *bytes),
        };
        // SAFETY: the memory is of its device's kind, and is kept until its work has been timed.
        unsafe { Buffer::new(address, bytes) }
    }

    pub fn download(mut self) -> Result<Vec<u8>> {
        match &mut self {
            Self::Host(data) => Ok(std::mem::take(data)),
            Self::Gpu { stream, address, bytes } => {
                let mut data = vec![0; *bytes];
                stream.context().bind_to_thread()?;
                // SAFETY: both have this length, and the copy ends before this returns.
                unsafe { result::memcpy_dtoh_async(&mut data, *address, stream.cu_stream()) }?;
                stream.synchronize()?;
                Ok(data)
            }
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Self::Gpu { stream, address, .. } = self
            && stream.context().bind_to_thread().is_ok()
        {
            // SAFETY: the allocation is ours, and freeing waits for the work that uses it.
            let _ = unsafe { result::free_sync(*address) };
        }
    }
}
