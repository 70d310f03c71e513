//! The transports for tensors in GPU memory, and how a group agrees on one.

mod cuda;
mod find;
mod gemm;
mod keep_alive;
mod launch;
mod local;
mod nccl;
mod nvml;
mod peer;
mod plan;
mod topology;

use std::sync::Arc;
use std::time::{Duration, Instant};

use log::Level;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use cuda::{CudaContext, Module, Uuid};
pub(crate) use cuda::{fill, survey};
pub use find::search_beside;
pub use gemm::installed_cublas;
pub(crate) use nccl::Nccl;

use crate::health::Health;
use crate::rendezvous::Mesh;
use crate::transport::Transport;
use crate::{ChannelKey, Error, Result, Settings, Stream, TransportChoice, settings};

/// What a member tells the others about its GPU.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Gpu {
    uuid: Uuid,
    /// Equal for members that are threads of one CUDA context.
    context: (u32, u64),
    multiprocessors: u32,
    resident_warps: u32,
    has_clusters: bool,
}

/// Fails at once if `stream` cannot run our kernels, so that no one waits for peers in vain.
pub(crate) fn probe(stream: Stream) -> Result<()> {
    Module::of(CudaContext::of(stream)?).map(drop)
}

/// Sets up the transport that all members can use.
pub(crate) fn connect(
    mut mesh: Mesh,
    key: &ChannelKey,
    health: Arc<Health>,
    settings: &Settings,
    stream: Stream,
) -> Result<Box<dyn Transport>> {
    keep_alive::collect();
    let module = Module::of(CudaContext::of(stream)?)?;
    module.context().with_relaxed_capture(|| {
        let gpus = agree(&mut mesh, describe(&module, settings))??;
        let members = mesh.members().to_vec();
        let (rank, mine) = (mesh.rank(), gpus[mesh.index()].uuid);
        let sharers = gpus.iter().filter(|gpu| gpu.uuid == mine).count();
        if sharers > 1 && gpus[..mesh.index()].iter().all(|gpu| gpu.uuid != mine) {
            log::warn!(
                "{sharers} ranks of group {members:?} share rank {rank}'s GPU, which is correct \
                 but slow; give each its own with `mdtrt run --own-gpu` or cudaSetDevice"
            );
        }

        let reason = match settings.transport {
            TransportChoice::Nccl => Error::environment(format!("{} is nccl", settings::TRANSPORT)),
            _ => match peer::choose(&mut mesh, key, &module, &gpus, settings)? {
                Ok(buffers) => {
                    let transport = peer::PeerTransport::new(buffers, mesh, &gpus, health)?;
                    return Ok(Box::new(transport) as Box<dyn Transport>);
                }
                Err(reason) => reason,
            },
        };
        if matches!(settings.transport, TransportChoice::Peer | TransportChoice::Shm) {
            return Err(Error::environment(format!(
                "group {members:?} cannot use the {} transport, because {reason}; unset {} to let \
                 it use another",
                settings.transport.name(),
                settings::TRANSPORT
            )));
        }

        // Where the links failed a test, users would not expect the slower transport.
        let is_expected = settings.transport == TransportChoice::Nccl || !mesh.is_local();
        let transport = nccl::NcclTransport::connect(mesh, &module, &gpus, health, settings);
        let transport =
            transport.map_err(|cause| without_transport(&members, &gpus, &reason, &cause))?;
        log::log!(
            if is_expected { Level::Info } else { Level::Warn },
            "rank {rank}: group {members:?} uses the nccl transport (NCCL {} in {}), because {reason}",
            transport.nccl().version, transport.nccl().file.display()
        );
        Ok(Box::new(transport))
    })
}

/// The error of a group that needs NCCL for `reason`, and cannot use it for `cause`.
fn without_transport(members: &[u32], gpus: &[Gpu], reason: &Error, cause: &Error) -> Error {
    let remedy = match shares_gpus(gpus) {
        true => {
            ". Ranks share a GPU, which NCCL allows only with NCCL_MULTI_RANK_GPU_ENABLE=1 in a \
             version that has it: give each its own with `mdtrt run --own-gpu`"
        }
        false => "",
    };
    let message = format!(
        "group {members:?} has no transport. It needs NCCL, because {reason}. But: {cause}{remedy}"
    );
    Error::new(cause.kind(), message)
}

/// Polls `is_done`, for at most `limit`.
fn wait_until(limit: Duration, is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() && start.elapsed() < limit {
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn shares_gpus(gpus: &[Gpu]) -> bool {
    has_twins(gpus, |gpu| gpu.uuid)
}

fn shares_contexts(gpus: &[Gpu]) -> bool {
    has_twins(gpus, |gpu| (gpu.uuid, gpu.context))
}

fn has_twins<T: PartialEq>(gpus: &[Gpu], key: impl Fn(&Gpu) -> T) -> bool {
    gpus.iter().enumerate().any(|(at, gpu)| gpus[..at].iter().any(|other| key(other) == key(gpu)))
}

fn describe(module: &Module, settings: &Settings) -> Result<Gpu> {
    let multiprocessors = module.context().multiprocessors()?;
    let mut uuid = module.context().device()?.uuid()?;
    if settings.test_link.is_some() {
        // Processes take turns with the whole GPU, so each can act as if it were alone on it.
        uuid.0[..size_of::<u32>()].copy_from_slice(&std::process::id().to_le_bytes());
    }
    Ok(Gpu {
        uuid,
        context: (std::process::id(), module.context().id()),
        multiprocessors,
        resident_warps: multiprocessors * module.resident_warps,
        has_clusters: module.has_clusters,
    })
}

/// Gives all members one verdict on a step: each one's value, or the first one's failure. The outer
/// error means that they could not talk.
fn agree<T: Serialize + DeserializeOwned>(
    mesh: &mut Mesh,
    mine: Result<T>,
) -> Result<Result<Vec<T>>> {
    let mine = mine.map_err(|error| error.within(format_args!("rank {}", mesh.rank())));
    Ok(mesh.all_gather(&mine)?.into_iter().collect())
}

/// Gives this member's result of `step` and what each member `told` of its own, if it went well for
/// all. Otherwise returns the verdict of [`agree`].
macro_rules! all_succeed {
    ($mesh:expr, $step:expr, $told:expr) => {{
        let mine = $step;
        match $crate::gpu::agree($mesh, mine.as_ref().map($told).map_err($crate::Error::clone))? {
            Ok(told) => (mine?, told),
            Err(reason) => return Ok(Err(reason)),
        }
    }};
}
use all_succeed;
