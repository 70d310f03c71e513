//! Asks NVML about GPUs that `CUDA_VISIBLE_DEVICES` hides from the CUDA driver, but not from it.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::os::unix::Library;

use super::cuda::Uuid;
use super::find::functions;

/// An `nvmlDevice_t`.
type Handle = *mut c_void;

const SUCCESS: c_int = 0;
const CAPABILITY_NVLINK: c_int = 2;
const STATUS_OK: c_int = 0;
const STATUS_UNKNOWN: c_int = 6;

functions! {
    Nvml:
    nvmlInit_v2() -> c_int;
    nvmlDeviceGetHandleByUUID(*const c_char, *mut Handle) -> c_int;
    nvmlDeviceGetP2PStatus(Handle, Handle, c_int, *mut c_int) -> c_int;
}

impl Nvml {
    /// The driver's copy, if it has one. It stays loaded and initialised for good.
    pub fn get() -> Option<&'static Self> {
        static OPENED: OnceLock<Option<Nvml>> = OnceLock::new();
        // SAFETY: this is NVML's name, and the library is never closed. It counts its users.
        let open = || unsafe {
            let library = Library::new("libnvidia-ml.so.1").ok()?;
            let nvml = Self::of(&library).ok()?;
            library.into_raw();
            ((nvml.nvmlInit_v2)() == SUCCESS).then_some(nvml)
        };
        OPENED.get_or_init(open).as_ref()
    }

    /// Whether NVLink joins the two, directly or through switches, if NVML knows.
    pub fn has_nvlink(&self, from: Uuid, to: Uuid) -> Option<bool> {
        let (from, to, mut status) = (self.handle(from)?, self.handle(to)?, STATUS_UNKNOWN);
        // SAFETY: the handles are NVML's own, and it writes one integer.
        let code =
            unsafe { (self.nvmlDeviceGetP2PStatus)(from, to, CAPABILITY_NVLINK, &mut status) };
        (code == SUCCESS && status != STATUS_UNKNOWN).then_some(status == STATUS_OK)
    }

    fn handle(&self, uuid: Uuid) -> Option<Handle> {
        let hex = format!("{:032x}", u128::from_be_bytes(uuid.0));
        let groups = ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]];
        let (name, mut handle) = (CString::new(groups.join("-")).ok()?, null_mut());
        // SAFETY: NVML reads the string, and writes one handle.
        let code = unsafe { (self.nvmlDeviceGetHandleByUUID)(name.as_ptr(), &mut handle) };
        (code == SUCCESS).then_some(handle)
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    /// GPUs 1 and 2 have NVLink, 3 has none, and NVML cannot tell for 4.
    const MACHINE: Nvml = {
        extern "C" fn init() -> c_int {
            SUCCESS
        }
        unsafe extern "C" fn find(name: *const c_char, handle: *mut Handle) -> c_int {
            // SAFETY: the caller passes a string, and room for a handle.
            unsafe {
                let name = CStr::from_ptr(name).to_str().unwrap();
                let number = name.strip_prefix("GPU-00000000-00ab-0000-0000-00000000000");
                let Some(number @ 1..=4) = number.and_then(|it| it.parse().ok()) else { return 6 };
                *handle = std::ptr::without_provenance_mut(number);
            }
            SUCCESS
        }
        unsafe extern "C" fn ask(from: Handle, to: Handle, what: c_int, out: *mut c_int) -> c_int {
            let nvlink = [0, 0, 0, 5, 6][from.addr().max(to.addr())];
            // SAFETY: the caller passes room for an integer.
            unsafe { *out = if what == 2 { nvlink } else { 0 } };
            SUCCESS
        }
        Nvml { nvmlInit_v2: init, nvmlDeviceGetHandleByUUID: find, nvmlDeviceGetP2PStatus: ask }
    };

    #[test]
    fn only_a_clear_answer_counts() {
        let uuid = |number: u128| Uuid((0xab << 80 | number).to_be_bytes());
        let answers = [2, 3, 4, 5].map(|other| MACHINE.has_nvlink(uuid(1), uuid(other)));
        assert_eq!(answers, [Some(true), Some(false), None, None]);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn nvml_finds_each_gpu_by_the_uuid_that_cuda_gives_and_agrees_on_its_links() {
        use crate::gpu::survey::{Link, gpus};
        let (nvml, gpus) = (Nvml::get().unwrap(), gpus().unwrap());
        assert!(nvml.handle(Uuid([7; 16])).is_none());
        for gpu in &gpus {
            assert!(nvml.handle(Uuid(gpu.uuid)).is_some());
            for (other, &link) in gpus.iter().zip(&gpu.links).filter(|it| *it.1 != Link::Itself) {
                let answer = nvml.has_nvlink(Uuid(gpu.uuid), Uuid(other.uuid));
                assert_eq!(answer, Some(link == Link::NvLink));
            }
        }
    }
}
