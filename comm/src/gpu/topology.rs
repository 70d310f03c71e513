//! What joins the members' GPUs.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Gpu;
use super::cuda::{Device, Uuid};
use super::nvml::Nvml;
use crate::rendezvous::Mesh;
use crate::settings::TestLink;
use crate::{Result, Settings};

/// A group has the last of these that any two of its members have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Topology {
    OneGpu,
    NvLink,
    Unknown,
    Pcie,
}

impl Topology {
    /// All members get the same answer. `device` is this member's.
    pub fn of(mesh: &mut Mesh, device: Device, gpus: &[Gpu], settings: &Settings) -> Result<Self> {
        let mine = gpus[mesh.index()].uuid;
        let to = |gpu: &Gpu| match settings.test_link {
            _ if gpu.uuid == mine => Self::OneGpu,
            Some(TestLink::NvLink) => Self::NvLink,
            Some(TestLink::Pcie | TestLink::None) => Self::Pcie,
            Some(TestLink::Unknown) | None => Self::between(device, mine, gpu.uuid),
        };
        let all = mesh.all_gather(&gpus.iter().map(to).max())?;
        Ok(all.into_iter().flatten().max().unwrap_or(Self::OneGpu))
    }

    fn between(device: Device, mine: Uuid, theirs: Uuid) -> Self {
        let has_nvlink = match Device::find(theirs) {
            Some(other) => Some(device.has_nvlink_to(other)),
            None => Nvml::get().and_then(|nvml| nvml.has_nvlink(mine, theirs)),
        };
        match has_nvlink {
            Some(true) => Self::NvLink,
            Some(false) => Self::Pcie,
            None => Self::Unknown,
        }
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OneGpu => "within one GPU",
            Self::NvLink => "over NVLink",
            Self::Unknown => "over a link that neither CUDA nor NVML describes",
            Self::Pcie => "over PCIe",
        })
    }
}
