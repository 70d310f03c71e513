//! NCCL's functions, opened at run time. cudarc's would open a fixed name, and panic without it.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LAZY};
use serde::{Deserialize, Serialize};

use crate::gpu::find::{functions, wheels};
use crate::process::file_containing;
use crate::{Error, Result, Settings, settings};

const SONAME: &str = "libnccl.so.2";

/// An `ncclComm_t`.
pub(super) type Comm = *mut c_void;
/// A `cudaStream_t`.
type Queue = *mut c_void;
/// A pointer to GPU memory, which the C ABI passes like this integer.
type Address = u64;

pub(super) const SUCCESS: c_int = 0;
pub(super) const IN_PROGRESS: c_int = 7;

/// As `ncclGetVersion`: 22809 is 2.28.9.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Version(pub c_int);

/// Earlier versions set up on a thread of their own, whose CUDA calls would spoil a capture.
const OLDEST: Version = Version(22800);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Before 2.9 the number had one digit fewer.
        let major = if self.0 < 10000 { 1000 } else { 10000 };
        write!(f, "{}.{}.{}", self.0 / major, self.0 % major / 100, self.0 % 100)
    }
}

/// An `ncclUniqueId`.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[repr(C)]
pub(super) struct Id([u64; 16]);

/// The `ncclConfig_t` of NCCL 2.18. Later ones read its size and fill in the rest.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cluster_size_and_block_limits: [c_int; 3],
    net_name: *const c_char,
    split_share: c_int,
    /// Later versions have a field here, which lies within `size`.
    padding: c_int,
}

impl Config {
    const UNSET: c_int = c_int::MIN;

    /// A communicator that does not block would start a thread for every call.
    pub const BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: 21800,
        blocking: 1,
        cluster_size_and_block_limits: [Self::UNSET; 3],
        net_name: std::ptr::null(),
        split_share: Self::UNSET,
        padding: Self::UNSET,
    };
}

functions! {
    Functions:
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(Comm) -> *const c_char;
    ncclGetUniqueId(*mut Id) -> c_int;
    ncclCommInitRankConfig(*mut Comm, c_int, Id, c_int, *mut Config) -> c_int;
    ncclCommGetAsyncError(Comm, *mut c_int) -> c_int;
    ncclCommAbort(Comm) -> c_int;
    ncclCommDestroy(Comm) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclAllReduce(Address, Address, usize, c_int, c_int, Comm, Queue) -> c_int;
    ncclReduceScatter(Address, Address, usize, c_int, c_int, Comm, Queue) -> c_int;
    ncclReduce(Address, Address, usize, c_int, c_int, c_int, Comm, Queue) -> c_int;
    ncclAllGather(Address, Address, usize, c_int, Comm, Queue) -> c_int;
    ncclBroadcast(Address, Address, usize, c_int, c_int, Comm, Queue) -> c_int;
    ncclSend(Address, usize, c_int, c_int, Comm, Queue) -> c_int;
    ncclRecv(Address, usize, c_int, c_int, Comm, Queue) -> c_int;
    ncclMemAlloc(*mut Address, usize) -> c_int;
    ncclMemFree(Address) -> c_int;
    ncclCommWindowRegister(Comm, Address, usize, *mut *mut c_void, c_int) -> c_int;
    ncclCommWindowDeregister(Comm, *mut c_void) -> c_int;
}

/// One copy of NCCL. It stays loaded for good.
pub(crate) struct Nccl {
    pub version: Version,
    pub file: PathBuf,
    pub(super) functions: Functions,
}

impl Nccl {
    /// The one that the settings name, else the process's, the system's or a wheel's.
    pub fn find(settings: &Settings) -> Result<Self> {
        let refuse = |cause| {
            Error::environment(format!(
                "{cause}; install NCCL {OLDEST} or later (`pip install nvidia-nccl-cu13`, or \
                 -cu12), or set {} to its {SONAME}",
                settings::NCCL
            ))
        };
        if let Some(file) = &settings.nccl {
            let library = Self::open(file);
            return library.map_err(|cause| refuse(format!("{}: {cause}", settings::NCCL)));
        }
        // For a bare name, the loader prefers the copy that is in the process to the system's.
        let mut causes = Vec::new();
        for file in [PathBuf::from(SONAME)].into_iter().chain(wheels("nccl", SONAME)) {
            match Self::open(&file) {
                Ok(library) => return Ok(library),
                Err(cause) => causes.push(cause),
            }
        }
        Err(refuse(format!("no usable NCCL was found ({})", causes.join("; "))))
    }

    fn open(file: &Path) -> std::result::Result<Self, String> {
        let text = |error: libloading::Error| error.to_string();
        // SAFETY: NCCL may be loaded at any time, and a library with this function is NCCL.
        unsafe {
            let library = Library::open(Some(file), RTLD_LAZY).map_err(text)?;
            let get_version: unsafe extern "C" fn(*mut c_int) -> c_int =
                *library.get(b"ncclGetVersion").map_err(text)?;
            let mut version = Version(0);
            get_version(&mut version.0);
            let file = file_containing(get_version as *const c_void).unwrap_or(file.into());
            if version < OLDEST {
                return Err(format!("{} is NCCL {version}, which is too old", file.display()));
            }
            let functions = Functions::of(&library).map_err(text)?;
            library.into_raw();
            Ok(Self { version, file, functions })
        }
    }

    /// Starts the service through which the members of a new communicator find each other.
    pub(super) fn new_id(&self) -> Result<Id> {
        let mut id = Id::default();
        // SAFETY: NCCL writes one id.
        self.status(unsafe { (self.functions.ncclGetUniqueId)(&mut id) }).map(|()| id)
    }

    pub(super) fn status(&self, code: c_int) -> Result<()> {
        if code == SUCCESS {
            return Ok(());
        }
        // SAFETY: both return static strings, and the second ignores its argument.
        let [kind, detail] = unsafe {
            let last = (self.functions.ncclGetLastError)(std::ptr::null_mut());
            [(self.functions.ncclGetErrorString)(code), last].map(|text| CStr::from_ptr(text))
        }
        .map(CStr::to_string_lossy);
        let cause = format!("NCCL {} failed: {kind} {detail}", self.version);
        Err(Error::environment(cause.trim_end()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_named_file_that_is_not_nccl_is_refused_with_a_remedy() {
        for (file, cause) in [("/no/libnccl.so.2", "/no/libnccl"), ("libc.so.6", "ncclGetVersion")]
        {
            let settings = Settings { nccl: Some(file.into()), ..Settings::default() };
            let error = Nccl::find(&settings).err().unwrap().to_string();
            assert!(error.starts_with("MDTRT_NCCL: ") && error.contains(cause), "{error}");
            assert!(error.contains("install NCCL 2.28.0 or later"), "{error}");
        }
    }
}
