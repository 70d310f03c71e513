//! The caller's memory and stream. Making one is the unsafe step; passing it on is safe.

use std::ffi::c_void;
use std::marker::PhantomData;

/// Where a world's tensors lie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemoryKind {
    /// GPU memory. Calls are queued on a stream.
    #[default]
    Gpu,
    /// CPU memory. A call has finished when it returns.
    Host,
}

/// A tensor's bytes, in the memory of the world that it is passed to.
#[derive(Clone, Copy, Debug)]
pub struct Buffer<'a> {
    address: *mut u8,
    len: usize,
    lifetime: PhantomData<&'a [u8]>,
}

impl Buffer<'_> {
    /// No bytes.
    pub const EMPTY: Self = Self { address: std::ptr::null_mut(), len: 0, lifetime: PhantomData };

    /// Wraps `len` bytes at `address`, which needs no alignment.
    ///
    /// # Safety
    /// The bytes must be of the world's [`MemoryKind`] and stay valid until every call that is
    /// given them has run. If passed as an output they must be writable, and nothing else may use
    /// them meanwhile. A null `address` is refused wherever `len` is not 0.
    pub unsafe fn new(address: *const c_void, len: usize) -> Self {
        Self { address: address.cast_mut().cast(), len, lifetime: PhantomData }
    }

    /// The first byte.
    pub fn address(self) -> *mut u8 {
        self.address
    }

    /// The length in bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Whether the two share a byte.
    #[inline]
    pub fn overlaps(self, other: Buffer<'_>) -> bool {
        let end = |buffer: Buffer<'_>| buffer.address.addr().saturating_add(buffer.len);
        self.address.addr().max(other.address.addr()) < end(self).min(end(other))
    }
}

/// A CUDA stream. Worlds of host memory ignore it.
#[derive(Clone, Copy, Debug)]
pub struct Stream(*mut c_void);

impl Stream {
    /// The default stream of the thread's current context.
    pub const DEFAULT: Self = Self(std::ptr::null_mut());

    /// Wraps a `cudaStream_t`.
    ///
    /// # Safety
    /// `raw` must be null or a stream that outlives every use of the result.
    pub unsafe fn new(raw: *mut c_void) -> Self {
        Self(raw)
    }

    /// The `cudaStream_t`.
    pub fn raw(self) -> *mut c_void {
        self.0
    }
}
