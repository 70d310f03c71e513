//! GPU memory that the library owns, for itself or shared with peers.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::without_provenance_mut;

use cudarc::driver::sys::{self, CUmemAllocationHandleType};

use super::{CudaContext, Device, RelaxedCapture, driver};
use crate::{Buffer, Result, Stream};

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// Queues the setting of every byte of `buffer`.
pub(crate) fn fill(buffer: Buffer, byte: u8, stream: Stream) -> Result<()> {
    let _entered = CudaContext::of(stream)?.enter()?;
    let address = buffer.address().addr() as u64;
    // SAFETY: a `Buffer` stays valid until the work queued for it has run.
    unsafe { driver!(cuMemsetD8Async(address, byte, buffer.len(), stream.raw().cast())) }
}

/// An allocation on any GPU, mapped for one. It outlives the process that made it.
pub(crate) struct Mapping {
    address: u64,
    bytes: usize,
}

/// Keeps an allocation alive until a mapping does.
struct Allocation(sys::CUmemGenericAllocationHandle);

impl Mapping {
    /// Allocates at least `bytes` on `device`. The descriptor lets others map them.
    pub fn allocate(device: Device, bytes: usize) -> Result<(Self, OwnedFd)> {
        let ((mapping, allocation), mut descriptor) =
            (Self::create(device, bytes, DESCRIPTOR)?, -1);
        let out = (&raw mut descriptor).cast();
        // SAFETY: the driver writes one descriptor, which is new, and ours to close.
        unsafe {
            driver!(cuMemExportToShareableHandle(out, allocation.0, DESCRIPTOR, 0))?;
            Ok((mapping, OwnedFd::from_raw_fd(descriptor)))
        }
    }

    /// The same for this member alone. Unlike [`Scratch`], it is freed without waiting for kernels.
    pub fn private(device: Device, bytes: usize) -> Result<Self> {
        let none = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE;
        Ok(Self::create(device, bytes, none)?.0)
    }

    fn create(
        device: Device,
        bytes: usize,
        handles: CUmemAllocationHandleType,
    ) -> Result<(Self, Allocation)> {
        // SAFETY: the properties are plain data, and the driver writes one value per call.
        unsafe {
            let properties = sys::CUmemAllocationProp {
                type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
                requestedHandleTypes: handles,
                location: location(device),
                ..std::mem::zeroed()
            };
            let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
            let (mut granularity, mut handle) = (1, 0);
            driver!(cuMemGetAllocationGranularity(&mut granularity, &properties, least))?;
            let bytes = bytes.next_multiple_of(granularity);
            driver!(cuMemCreate(&mut handle, bytes, &properties, 0))?;
            let allocation = Allocation(handle);
            Ok((Self::map(&allocation, bytes, device)?, allocation))
        }
    }

    /// Maps another member's allocation of exactly `bytes` for `device`.
    pub fn import(descriptor: &OwnedFd, bytes: usize, device: Device) -> Result<Self> {
        let shared: *mut c_void = without_provenance_mut(descriptor.as_raw_fd() as usize);
        let mut handle = 0;
        // SAFETY: the driver takes the descriptor by value, checks it, and writes one handle.
        unsafe { driver!(cuMemImportFromShareableHandle(&mut handle, shared, DESCRIPTOR)) }?;
        Self::map(&Allocation(handle), bytes, device)
    }

    fn map(allocation: &Allocation, bytes: usize, device: Device) -> Result<Self> {
        let access = sys::CUmemAccessDesc {
            location: location(device),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let mut address = 0;
        // SAFETY: the range is newly reserved, so mapping it disturbs nothing.
        unsafe {
            driver!(cuMemAddressReserve(&mut address, bytes, 0, 0, 0))?;
            let mapping = Self { address, bytes };
            driver!(cuMemMap(address, bytes, 0, allocation.0, 0))?;
            driver!(cuMemSetAccess(address, bytes, &access, 1))?;
            Ok(mapping)
        }
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The address of `bytes` at `offset`. Panics if they are not all mapped.
    pub fn range(&self, offset: usize, bytes: usize) -> u64 {
        assert!(offset + bytes <= self.bytes, "the range lies outside the mapping");
        self.address + offset as u64
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let _relaxed = RelaxedCapture::begin();
        // SAFETY: the range is ours, and whoever launches kernels on it keeps it until they end.
        unsafe {
            let _ = driver!(cuMemUnmap(self.address, self.bytes));
            let _ = driver!(cuMemAddressFree(self.address, self.bytes));
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        let _ = unsafe { driver!(cuMemRelease(self.0)) };
    }
}

fn location(device: Device) -> sys::CUmemLocation {
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device.0 }
}

/// GPU memory that no other member maps. Dropping it waits for the whole context.
pub(crate) struct Scratch {
    addresses: Range<u64>,
    context: CudaContext,
}

impl Scratch {
    pub fn new(context: CudaContext, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the driver writes one address.
        context.with_relaxed_capture(|| unsafe { driver!(cuMemAlloc_v2(&mut address, bytes)) })?;
        Ok(Self { addresses: address..address + bytes as u64, context })
    }

    pub fn addresses(&self) -> Range<u64> {
        self.addresses.clone()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and whoever queues work on it keeps it until that ends.
        let _ = self
            .context
            .with_relaxed_capture(|| unsafe { driver!(cuMemFree_v2(self.addresses.start)) });
    }
}
