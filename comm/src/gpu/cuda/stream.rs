//! Streams, events and graph capture.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureStatus};

use super::{CudaContext, Mapping, driver};
use crate::{Result, Stream};

/// A stream for set-up, which waits for none of the caller's. Use it within [`CudaContext::with_relaxed_capture`].
pub(crate) struct PrivateStream {
    raw: sys::CUstream,
    context: CudaContext,
}

// SAFETY: any thread may use a stream.
unsafe impl Send for PrivateStream {}
// SAFETY: as above.
unsafe impl Sync for PrivateStream {}

impl PrivateStream {
    /// In the current context. This can wait for that context's kernels.
    pub fn new() -> Result<Self> {
        let (mut raw, context) = (null_mut(), CudaContext::current()?);
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the driver writes one handle.
        unsafe { driver!(cuStreamCreate(&mut raw, flags)) }?;
        Ok(Self { raw, context })
    }

    /// Runs `queue` on this stream, and waits for what it queued.
    pub fn complete(&self, queue: impl FnOnce(Stream) -> Result<()>) -> Result<()> {
        // SAFETY: the stream outlives this call.
        let queued = queue(unsafe { Stream::new(self.raw.cast()) });
        // SAFETY: as above.
        queued.and(unsafe { driver!(cuStreamSynchronize(self.raw)) })
    }

    /// Sets `count` words of `mapping` from byte `offset`.
    pub fn set(&self, mapping: &Mapping, offset: usize, count: usize, word: u32) -> Result<()> {
        let address = mapping.range(offset, count * size_of::<u32>());
        // SAFETY: the range is mapped, and the work ends before this returns.
        self.complete(|_| unsafe { driver!(cuMemsetD32Async(address, word, count, self.raw)) })
    }

    /// Writes `words` to the start of `mapping`.
    pub fn write(&self, mapping: &Mapping, words: &[u32]) -> Result<()> {
        let (bytes, host) = (size_of_val(words), words.as_ptr().cast());
        let address = mapping.range(0, bytes);
        // SAFETY: both ranges are valid, and the work ends before this returns.
        self.complete(|_| unsafe { driver!(cuMemcpyHtoDAsync_v2(address, host, bytes, self.raw)) })
    }

    /// Reads `mapping` from byte `offset` into `words`.
    pub fn read(&self, mapping: &Mapping, offset: usize, words: &mut [u32]) -> Result<()> {
        let (bytes, host) = (size_of_val(words), words.as_mut_ptr().cast());
        let address = mapping.range(offset, bytes);
        // SAFETY: both ranges are valid, and the work ends before this returns.
        self.complete(|_| unsafe { driver!(cuMemcpyDtoHAsync_v2(host, address, bytes, self.raw)) })
    }
}

impl Drop for PrivateStream {
    fn drop(&mut self) {
        // SAFETY: `with_relaxed_capture` has checked that the context still exists. Queued work goes on.
        let destroy = || unsafe { driver!(cuStreamDestroy_v2(self.raw)) };
        let _ = self.context.with_relaxed_capture(destroy);
    }
}

/// A stream for work that runs beside the caller's. It joins the caller's captures.
pub(crate) struct SideStream {
    own: PrivateStream,
    event: Event,
}

impl SideStream {
    pub fn new(context: CudaContext) -> Result<Self> {
        let own = context.with_relaxed_capture(PrivateStream::new)?;
        Ok(Self { own, event: Event::new(context)? })
    }

    /// Valid while this lives.
    pub fn stream(&self) -> Stream {
        // SAFETY: the stream is ours.
        unsafe { Stream::new(self.own.raw.cast()) }
    }

    /// Whether it can work for `stream`. It stays in a capture until that ends.
    pub fn is_free_for(&self, stream: Stream) -> bool {
        let id = |stream| Capture::of(stream).map(|it| it.map(|capture| capture.id));
        id(self.stream()).is_ok_and(|own| own.is_none() || Ok(own) == id(stream))
    }

    /// Makes its later work wait for what is on `stream` now.
    pub fn fork(&mut self, stream: Stream) -> Result<()> {
        self.order(stream, self.stream())
    }

    /// Makes the later work of `stream` wait for what is on this now.
    pub fn join(&mut self, stream: Stream) -> Result<()> {
        self.order(self.stream(), stream)
    }

    /// A wait keeps the mark that it saw, so one event serves for all.
    fn order(&mut self, first: Stream, then: Stream) -> Result<()> {
        self.event.record(first)?;
        // SAFETY: the stream is valid, so the context and its event are too.
        unsafe { driver!(cuStreamWaitEvent(then.raw().cast(), self.event.raw, 0)) }
    }
}

/// Marks a point in a stream.
pub(crate) struct Event {
    raw: sys::CUevent,
    context: CudaContext,
}

// SAFETY: the driver's event calls are thread-safe.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub fn new(context: CudaContext) -> Result<Self> {
        let mut raw = null_mut();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the driver writes one handle.
        context.with_relaxed_capture(|| unsafe { driver!(cuEventCreate(&mut raw, flags)) })?;
        Ok(Self { raw, context })
    }

    /// Moves the mark to the end of `stream`, which is of the event's context.
    pub fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: the stream is valid, so the context and its event are too.
        unsafe { driver!(cuEventRecord(self.raw, stream.raw().cast())) }
    }

    /// Whether work before the mark may still run. None does in a failed or destroyed context.
    pub fn is_pending(&self) -> bool {
        // SAFETY: `with_relaxed_capture` has checked that the context, and so the event, still exists.
        let state =
            self.context.with_relaxed_capture(|| Ok(unsafe { sys::cuEventQuery(self.raw) }));
        state == Ok(CUresult::CUDA_ERROR_NOT_READY)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `with_relaxed_capture` has checked that the context, and so the event, still exists.
        let _ =
            self.context.with_relaxed_capture(|| unsafe { driver!(cuEventDestroy_v2(self.raw)) });
    }
}

/// A graph that a stream is being captured into.
pub(crate) struct Capture {
    pub id: u64,
    graph: sys::CUgraph,
}

impl Capture {
    pub fn of(stream: Stream) -> Result<Option<Self>> {
        let mut state = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut id, mut graph) = (0, null_mut());
        // SAFETY: a `Stream` is valid, and the driver writes only the outputs that it is given.
        unsafe {
            driver!(cuStreamGetCaptureInfo_v2(
                stream.raw().cast(),
                &mut state,
                &mut id,
                &mut graph,
                null_mut(),
                null_mut()
            ))
        }?;
        let is_active = state == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
        Ok(is_active.then_some(Self { id, graph }))
    }

    /// Whether a blocking stream of the current context is being captured. Asking spoils nothing.
    pub fn forbids_legacy_stream() -> bool {
        let mut state = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the driver writes one status.
        let code = unsafe { sys::cuStreamIsCapturing(null_mut(), &mut state) };
        code == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
    }

    /// Keeps `value` until the graph, its copies and their launches are all gone. It is then
    /// dropped on a thread of the driver, where it must make no CUDA call.
    pub fn keep<T: Send + 'static>(&self, value: T) -> Result<()> {
        unsafe extern "C" fn release<T>(value: *mut c_void) {
            // SAFETY: this is the box that `keep` made, and the driver calls this once.
            let value = unsafe { Box::from_raw(value.cast::<T>()) };
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(value)));
        }
        let value = Box::into_raw(Box::new(value)).cast();
        let flags = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let mut object = null_mut();
        // SAFETY: the graph lives while its capture does. The box has one owner at each point.
        unsafe {
            driver!(cuUserObjectCreate(&mut object, value, Some(release::<T>), 1, flags))
                .inspect_err(|_| release::<T>(value))?;
            let retained = driver!(cuGraphRetainUserObject(self.graph, object, 1, 0));
            retained.and(driver!(cuUserObjectRelease(object, 1)))
        }
    }
}
