//! Host memory that the library owns and kernels use.
//!
//! It is only lent to the driver, so it stays valid after the caller has destroyed the context.

use std::ffi::{c_ulong, c_void};
use std::os::fd::OwnedFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use cudarc::driver::sys;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use rustix::process::{Resource, getrlimit};

use super::{CudaContext, driver};
use crate::{Error, Result};

/// A range of host memory that is pinned, and mapped for one context's GPU.
struct Registration {
    host: usize,
    address: u64,
    context: CudaContext,
}

impl Registration {
    /// # Safety
    /// The range must be whole pages that outlive the result.
    unsafe fn new(context: CudaContext, host: *mut c_void, bytes: usize) -> Result<Self> {
        // SAFETY: the caller's promise, and the driver writes one address.
        context.with_relaxed_capture(|| unsafe {
            driver!(cuMemHostRegister_v2(host, bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP))?;
            let mut this = Self { host: host as usize, address: 0, context };
            driver!(cuMemHostGetDevicePointer_v2(&mut this.address, host, 0))?;
            Ok(this)
        })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let host = self.host as *mut c_void;
        // SAFETY: `new` registered the range, and whoever launches kernels keeps it until they end.
        let _ = self.context.with_relaxed_capture(|| unsafe { driver!(cuMemHostUnregister(host)) });
    }
}

/// Zeroed host words that kernels can read and write.
pub(crate) struct HostPage {
    // First, so that it ends before the memory.
    registration: Registration,
    words: Arc<Words>,
}

/// A page of its own, because the driver pins whole pages.
#[cfg_attr(target_arch = "aarch64", repr(align(65536)))]
#[repr(align(4096))]
pub(crate) struct Words(pub [AtomicU32; 1024]);

impl Words {
    /// The word at byte `offset`.
    pub fn at(&self, offset: usize) -> &AtomicU32 {
        &self.0[offset / size_of::<u32>()]
    }

    /// The words from byte `offset`. Nothing makes them one snapshot.
    pub fn read<const COUNT: usize>(&self, offset: usize) -> [u32; COUNT] {
        std::array::from_fn(|i| self.at(offset + i * size_of::<u32>()).load(Ordering::Acquire))
    }

    /// The same for a number in two words.
    pub fn read_wide(&self, offset: usize) -> u64 {
        let [low, high] = self.read(offset);
        u64::from(high) << 32 | u64::from(low)
    }
}

impl HostPage {
    pub fn new(context: CudaContext) -> Result<Self> {
        let words = Arc::new(Words([const { AtomicU32::new(0) }; 1024]));
        let host = Arc::as_ptr(&words).cast_mut().cast();
        // SAFETY: the page outlives the registration.
        let registration = unsafe { Registration::new(context, host, size_of::<Words>()) }?;
        Ok(Self { registration, words })
    }

    /// The page as kernels address it.
    pub fn address(&self) -> u64 {
        self.registration.address
    }

    pub fn words(&self) -> Arc<Words> {
        self.words.clone()
    }
}

/// Host memory that several members' kernels use. It has no name and counts against no file
/// system, and it ends with its last mapping, however the processes end.
pub(crate) struct HostMapping {
    // First, so that it ends before the memory.
    registration: Registration,
    _pages: Pages,
}

impl HostMapping {
    /// Zeroed memory near the context's GPU. The descriptor lets others map it.
    pub fn allocate(context: CudaContext, bytes: usize) -> Result<(Self, OwnedFd)> {
        let bytes = whole_pages(bytes);
        // Passing this limit would kill the process.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < bytes as u64) {
            return Err(Error::environment(format!(
                "`ulimit -f` is below {bytes} bytes; raise it"
            )));
        }
        let file = memfd_create("mdtrt", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .map_err(failed("memfd_create"))?;
        ftruncate(&file, bytes as u64).map_err(failed("ftruncate"))?;
        let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        fcntl_add_seals(&file, seals).map_err(failed("sealing shared memory"))?;
        let pages = Pages::map(&file, bytes)?;
        if let Some(node) = context.device()?.numa_node() {
            pages.prefer(node);
        }
        Ok((Self::pin(context, pages)?, file))
    }

    /// Maps another member's allocation of `bytes`.
    pub fn import(descriptor: &OwnedFd, bytes: usize, context: CudaContext) -> Result<Self> {
        Self::pin(context, Pages::map(descriptor, whole_pages(bytes))?)
    }

    /// Pages come into being here, so a lack of memory is an error and not a signal.
    fn pin(context: CudaContext, pages: Pages) -> Result<Self> {
        // SAFETY: the pages outlive the registration.
        let registration = unsafe { Registration::new(context, pages.start(), pages.bytes) }?;
        Ok(Self { registration, _pages: pages })
    }

    /// The memory as kernels address it.
    pub fn address(&self) -> u64 {
        self.registration.address
    }
}

/// A shared mapping of a file, which no forked child inherits.
struct Pages {
    start: usize,
    bytes: usize,
    /// In a forked child the range is free, and may hold something else by now.
    owner: u32,
}

impl Pages {
    fn map(file: &OwnedFd, bytes: usize) -> Result<Self> {
        let (access, owner) = (ProtFlags::READ | ProtFlags::WRITE, std::process::id());
        // SAFETY: the kernel picks a free range, so nothing else is disturbed.
        unsafe {
            let start = mmap(null_mut(), bytes, access, MapFlags::SHARED, file, 0);
            let pages = Self { start: start.map_err(failed("mmap"))? as usize, bytes, owner };
            madvise(pages.start(), bytes, Advice::LinuxDontFork).map_err(failed("madvise"))?;
            Ok(pages)
        }
    }

    fn start(&self) -> *mut c_void {
        self.start as *mut c_void
    }

    /// Only a wish: containers often forbid it, and the pages then lie near this thread.
    fn prefer(&self, node: u32) {
        let Some(nodes) = c_ulong::checked_shl(1, node) else { return };
        // The kernel reads one bit fewer than it is told.
        let (policy, bits) = (libc::MPOL_PREFERRED as c_ulong, c_ulong::from(c_ulong::BITS + 1));
        // SAFETY: the range is ours, and the kernel reads one word.
        unsafe {
            let flags: c_ulong = 0;
            libc::syscall(libc::SYS_mbind, self.start, self.bytes, policy, &nodes, bits, flags)
        };
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.owner == std::process::id() {
            // SAFETY: the range is ours, and the host holds no reference into it.
            let _ = unsafe { munmap(self.start(), self.bytes) };
        }
    }
}

fn whole_pages(bytes: usize) -> usize {
    bytes.next_multiple_of(rustix::param::page_size())
}

fn failed(step: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| Error::environment(format!("{step} failed: {errno}"))
}

#[cfg(test)]
mod tests {
    use rustix::mm::mmap_anonymous;

    use super::*;

    #[test]
    fn a_forked_child_neither_inherits_the_pages_nor_unmaps_what_takes_their_place() {
        let (file, bytes) = (memfd_create("test", MemfdFlags::CLOEXEC).unwrap(), whole_pages(1));
        let (pages, mut status) = (Pages::map(&file, bytes).unwrap(), -1);
        // SAFETY: the child makes only system calls, and uses only a range that was free.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
                let own = mmap_anonymous(pages.start(), bytes, ProtFlags::READ, flags);
                drop(pages);
                libc::_exit(own.map_or(1, |own| own.cast::<i32>().read_volatile()));
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
    }
}
