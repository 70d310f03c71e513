//! What this machine offers, for `mdtrt doctor`.

pub use crate::gpu::survey::{GpuInfo, Link, driver, gpus};
pub use crate::gpu::{installed_cublas as cublas, search_beside};
use crate::process::Installed;
use crate::{Result, Settings, gpu};

/// The NCCL that the `nccl` transport would use.
pub fn nccl(settings: &Settings) -> Result<Installed> {
    let gpu::Nccl { version, file, .. } = gpu::Nccl::find(settings)?;
    Ok(Installed { version: version.to_string(), file })
}
