//! The compiled kernels, their names and their parameters. Launching them is `mdtrt-comm`'s job.

#![forbid(unsafe_code)]

mod params;
mod variants;

use std::sync::LazyLock;

pub use params::*;
pub use variants::*;

// Hopper's parameters start 16 bytes past a multiple of 64, so `NormParams::padding` makes the norm's end
// on one. If they end 8 bytes sooner, the driver takes 0.2 µs longer to launch.
const _: () = assert!(size_of::<NormParams>() % 64 == 48);

#[repr(align(16))]
struct Aligned<Bytes: ?Sized>(Bytes);

static IMAGE: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));

/// The major version of the CUDA that compiled the kernels. An older driver cannot load them.
pub const CUDA_MAJOR: i32 = include!(concat!(env!("OUT_DIR"), "/cuda_major"));

/// The fatbin, for `cuModuleLoadData`.
pub fn image() -> &'static [u8] {
    &IMAGE.0
}

/// A kernel that is built, by its place among [`variants`].
#[derive(Clone, Copy, Debug)]
pub struct Kernel(usize);

impl Kernel {
    /// The kernel for `variant`, if one is built.
    pub fn find(variant: Variant) -> Option<Self> {
        static BUILT: LazyLock<Vec<Variant>> = LazyLock::new(variants);
        BUILT.iter().position(|&built| built == variant).map(Self)
    }

    /// The kernel for a `variant` that assumes no group's shape. All of those are built.
    pub fn of(variant: Variant) -> Self {
        Self::find(variant).expect("a kernel for every general variant")
    }

    /// Its place among [`variants`].
    pub fn index(self) -> usize {
        self.0
    }
}
