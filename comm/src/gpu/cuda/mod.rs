//! The few driver calls that mdtrt needs, with owned handles and errors instead of panics.

mod host;
mod memory;
mod module;
mod stream;
pub(crate) mod survey;

use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUdevice_attribute, CUresult, CUstreamCaptureMode};
use serde::{Deserialize, Serialize};

pub(crate) use host::{HostMapping, HostPage, Words};
pub(crate) use memory::{Mapping, Scratch, fill};
pub(crate) use module::{Grid, Module};
pub(crate) use stream::{Capture, Event, PrivateStream, SideStream};

use crate::{Error, Result, Stream};

/// Calls a driver function, and turns its status into an error that names it.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::gpu::cuda::status(
            stringify!($function),
            cudarc::driver::sys::$function($($argument),*),
        )
    };
}
use driver;

fn status(function: &str, code: CUresult) -> Result<()> {
    if code == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(function, code)) }
}

#[cold]
fn failure(function: &str, code: CUresult) -> Error {
    let mut text = c"no description".as_ptr();
    // SAFETY: the driver writes a pointer to a static string, or null.
    let text = unsafe {
        let _ = sys::cuGetErrorString(code, &mut text);
        if text.is_null() { c"" } else { CStr::from_ptr(text) }
    };
    Error::environment(format!("{function} failed: {} ({code:?})", text.to_string_lossy()))
}

/// Opens the driver once. cudarc panics on a missing library or symbol, so this comes first.
fn open_driver() -> Result<()> {
    static OPENED: OnceLock<Result<()>> = OnceLock::new();
    let open = || {
        let remedy = "run on a machine with an NVIDIA GPU and a driver for CUDA 12 or later, or \
                      make a world of host memory";
        // SAFETY: the driver's initialisers are sound, and it is called only if it is there.
        unsafe {
            if !sys::is_culib_present() || !has_symbol("cuCtxGetId") {
                return Err(Error::environment(format!(
                    "no usable CUDA driver was found; {remedy}"
                )));
            }
            driver!(cuInit(0)).map_err(|error| Error::environment(format!("{error}; {remedy}")))
        }
    };
    OPENED.get_or_init(open).clone()
}

/// # Safety
/// The driver's library must be present.
unsafe fn has_symbol(name: &str) -> bool {
    // SAFETY: the symbol is not used.
    unsafe { sys::culib().get::<*const ()>(name.as_bytes()).is_ok() }
}

/// A GPU's identity, which unlike its ordinal is the same in every process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Uuid(pub [u8; 16]);

/// A GPU that this process can see.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Device(sys::CUdevice);

impl Device {
    /// The visible GPU with this identity.
    pub fn find(uuid: Uuid) -> Option<Self> {
        open_driver().ok()?;
        let mut count = 0;
        // SAFETY: the driver is open, and writes one integer.
        unsafe { driver!(cuDeviceGetCount(&mut count)) }.ok()?;
        (0..count).map(Self).find(|device| device.uuid() == Ok(uuid))
    }

    pub fn uuid(self) -> Result<Uuid> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: the driver writes one UUID.
        unsafe { driver!(cuDeviceGetUuid_v2(&mut uuid, self.0)) }?;
        Ok(Uuid(uuid.bytes.map(|byte| byte as u8)))
    }

    fn attribute(self, attribute: CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the driver writes one integer.
        unsafe { driver!(cuDeviceGetAttribute(&mut value, attribute, self.0)) }?;
        Ok(value)
    }

    /// The major and minor compute capability.
    pub fn capability(self) -> Result<(i32, i32)> {
        let major = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
        let minor = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR;
        Ok((self.attribute(major)?, self.attribute(minor)?))
    }

    /// The nearest node of host memory, if the machine has nodes and the driver can tell.
    fn numa_node(self) -> Option<u32> {
        self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID).ok()?.try_into().ok()
    }

    /// Whether NVLink joins the two. The driver only says that indirectly: PCIe lacks atomics.
    pub fn has_nvlink_to(self, other: Self) -> bool {
        let atomics = sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        let mut value = 0;
        // SAFETY: the driver writes one integer.
        let asked =
            unsafe { driver!(cuDeviceGetP2PAttribute(&mut value, atomics, self.0, other.0)) };
        asked.is_ok() && value != 0
    }
}

/// The caller's CUDA context. mdtrt makes none of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CudaContext {
    raw: sys::CUcontext,
    /// Unlike the handle, never reused after the context is destroyed.
    id: u64,
}

// SAFETY: any thread may make a context current.
unsafe impl Send for CudaContext {}
// SAFETY: as above.
unsafe impl Sync for CudaContext {}

impl CudaContext {
    /// The context that `stream` belongs to.
    pub fn of(stream: Stream) -> Result<Self> {
        open_driver()?;
        let mut raw = null_mut();
        // SAFETY: a `Stream` is valid, and the driver writes one handle.
        unsafe { driver!(cuStreamGetCtx(stream.raw().cast(), &mut raw)) }.map_err(|error| {
            error.within("pass a valid stream, or call cudaSetDevice on this thread first")
        })?;
        Ok(Self { raw, id: Self::id_of(raw)? })
    }

    /// This thread's. Asking the default stream would fail while a blocking stream is being captured.
    fn current() -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the driver writes one handle.
        unsafe { driver!(cuCtxGetCurrent(&mut raw)) }?;
        Ok(Self { raw, id: Self::id_of(raw)? })
    }

    pub fn id(self) -> u64 {
        self.id
    }

    fn id_of(raw: sys::CUcontext) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the driver refuses a destroyed context, and writes one integer.
        unsafe { driver!(cuCtxGetId(raw, &mut id)) }?;
        Ok(id)
    }

    /// Makes this context current until the result is dropped.
    pub fn enter(self) -> Result<Entered> {
        let mut current = null_mut();
        // SAFETY: the driver writes one handle, and checks the one that it is given.
        unsafe {
            driver!(cuCtxGetCurrent(&mut current))?;
            if current != self.raw {
                driver!(cuCtxPushCurrent_v2(self.raw))?;
            }
        }
        Ok(Entered { pushed: current != self.raw, on_this_thread: PhantomData })
    }

    /// Runs `work` in this context, allowed to allocate and to wait even though a graph is being
    /// captured. Fails if the caller has destroyed the context, and with it our handles.
    pub fn with_relaxed_capture<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if Self::id_of(self.raw)? != self.id {
            return Err(Error::environment("the channel's CUDA context was destroyed"));
        }
        let _entered = self.enter()?;
        let _relaxed = RelaxedCapture::begin()?;
        work()
    }

    pub fn device(self) -> Result<Device> {
        let _entered = self.enter()?;
        let mut device = 0;
        // SAFETY: the driver writes one integer.
        unsafe { driver!(cuCtxGetDevice(&mut device)) }?;
        Ok(Device(device))
    }

    /// Whether this is the context that the CUDA runtime uses for its GPU.
    pub fn is_primary(self) -> Result<bool> {
        let (device, mut primary, mut is_active) = (self.device()?.0, null_mut(), 0);
        // SAFETY: the driver writes one value per output. Retaining an active context creates none.
        unsafe {
            driver!(cuDevicePrimaryCtxGetState(device, &mut 0, &mut is_active))?;
            if is_active != 0 {
                driver!(cuDevicePrimaryCtxRetain(&mut primary, device))?;
                driver!(cuDevicePrimaryCtxRelease_v2(device))?;
            }
        }
        Ok(primary == self.raw)
    }

    /// The multiprocessors that this context may use, which can be fewer than the GPU has.
    pub fn multiprocessors(self) -> Result<u32> {
        // SAFETY: the driver is open. It fills in a plain struct whose type it was told.
        unsafe {
            let mut share: sys::CUdevResource = std::mem::zeroed();
            let kind = sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
            if has_symbol("cuCtxGetDevResource")
                && driver!(cuCtxGetDevResource(self.raw, &mut share, kind)).is_ok()
            {
                return Ok(share.__bindgen_anon_1.sm.smCount);
            }
        }
        let all = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        Ok(self.device()?.attribute(all)? as u32)
    }
}

/// See [`CudaContext::enter`].
pub(crate) struct Entered {
    pushed: bool,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: this pops the context that `enter` pushed on this thread.
            let _ = unsafe { driver!(cuCtxPopCurrent_v2(&mut null_mut())) };
        }
    }
}

/// Holds the thread's own capture mode, to put it back.
struct RelaxedCapture(CUstreamCaptureMode);

impl RelaxedCapture {
    fn begin() -> Result<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the driver swaps one value.
        unsafe { driver!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Self(mode))
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: the driver swaps one value.
        let _ = unsafe { driver!(cuThreadExchangeStreamCaptureMode(&mut self.0)) };
    }
}
