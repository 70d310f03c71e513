//! How a group agrees on where its mailboxes lie: on its GPUs, which is `peer`, or on the host,
//! which is `shm`. Both give the same bits, so a clock may decide.

use std::sync::Arc;

use log::Level;
use mdtrt_kernels::SLOTS;

use super::PeerBuffers;
use super::probe::{self, TIMED_BYTES, Times};
use crate::gpu::cuda::Module;
use crate::gpu::plan::{Fabric, Planner};
use crate::gpu::topology::Topology;
use crate::gpu::{Gpu, shares_contexts};
use crate::rendezvous::Mesh;
use crate::{ChannelKey, Error, Result, Settings, TransportChoice, settings};

/// A member that stalls fails a probe too, and the verdict lasts as long as the channel.
const PROBES: u32 = 2;

/// The buffers that serve the group best, among those that the settings allow. All members get the
/// same inner error, which says why none does. Runs within the module's context.
pub(in crate::gpu) fn choose(
    mesh: &mut Mesh,
    key: &ChannelKey,
    module: &Arc<Module>,
    gpus: &[Gpu],
    settings: &Settings,
) -> Result<Result<PeerBuffers>> {
    if !mesh.is_local() {
        return Ok(Err(Error::environment("its ranks are on several machines")));
    } else if gpus.len() > SLOTS as usize {
        return Ok(Err(Error::environment(format!("it has more than {SLOTS} ranks"))));
    }
    let topology = Topology::of(mesh, module.context().device()?, gpus, settings)?;
    // Streams of one context may share a hardware queue, where a series of calls would block.
    let is_timed = topology >= Topology::Unknown && !shares_contexts(gpus);
    let candidates = candidates(settings.transport, topology);

    let mut findings = Findings::default();
    for (index, &fabric) in candidates.iter().enumerate() {
        let (has_one, is_last) = (!findings.working.is_empty(), index + 1 == candidates.len());
        // If one plan for `peer` has failed, so would the other.
        if (has_one && !is_timed) || (fabric != Fabric::Host && !findings.failures.is_empty()) {
            continue;
        }
        for attempt in 1..=PROBES {
            let mut buffers = match PeerBuffers::new(mesh, key, module, gpus, fabric, settings)? {
                Ok(buffers) => buffers,
                Err(reason) => {
                    findings.failures.push((fabric, reason));
                    break;
                }
            };
            let probed = match topology {
                // There is no link between GPUs to doubt.
                Topology::OneGpu => Ok(Times::default()),
                _ => probe::run(mesh, &mut buffers, is_timed && (has_one || !is_last))?,
            };
            match probed {
                Ok(times) => {
                    findings.working.push((buffers, times));
                    break;
                }
                Err(_) if attempt < PROBES => {}
                Err(reason) => findings.failures.push((fabric, explain_probe(fabric, reason))),
            }
            findings.broken.push(buffers);
        }
    }
    let verdict = findings.conclude(mesh, topology, settings.transport);
    // This last round keeps any kernel from waiting while a peer still sets up.
    mesh.all_gather(&())?;
    Ok(verdict)
}

/// What trying the candidates has shown. It is the same on all members.
#[derive(Default)]
struct Findings {
    working: Vec<(PeerBuffers, Times)>,
    /// Those that failed a probe.
    broken: Vec<PeerBuffers>,
    failures: Vec<(Fabric, Error)>,
}

impl Findings {
    /// Takes the fastest buffers, and logs why.
    fn conclude(
        self,
        mesh: &Mesh,
        topology: Topology,
        choice: TransportChoice,
    ) -> Result<PeerBuffers> {
        let Self { mut working, broken, failures } = self;
        // Many GPUs have no peer access, but one that loses data is a fault of the machine.
        let level =
            if broken.is_empty() || failures.is_empty() { Level::Info } else { Level::Warn };
        let failures = list(failures.iter().map(|(fabric, reason)| match choice {
            TransportChoice::Auto => format!("{} does not work ({reason})", fabric.transport()),
            _ => reason.to_string(),
        }));
        let timed: Vec<_> = working.iter().map(|(it, times)| (it.planner.fabric, *times)).collect();
        let Some(best) = fastest(&timed) else { return Err(Error::environment(failures)) };
        let (mut buffers, _) = working.remove(best);
        buffers.keep(broken.into_iter().chain(working.into_iter().map(|(buffers, _)| buffers)));

        let Planner { fabric, warps, .. } = buffers.planner;
        let way = if fabric == Fabric::Host {
            "through host memory".into()
        } else {
            topology.to_string()
        };
        let reason = match fabric {
            _ if timed.len() > 1 => format!("it was the fastest: {}", describe(&timed)),
            Fabric::Host if failures.is_empty() => format!("{} is shm", settings::TRANSPORT),
            Fabric::Host => failures,
            _ => "its GPUs reach each other's memory".into(),
        };
        let (rank, members, transport) = (mesh.rank(), mesh.members(), fabric.transport());
        log::log!(
            level,
            "rank {rank}: group {members:?} uses the {transport} transport {way}, with at most \
             {warps} warps a rank, because {reason}"
        );
        Ok(buffers)
    }
}

/// In the order of preference.
fn candidates(choice: TransportChoice, topology: Topology) -> Vec<Fabric> {
    let on_gpus: &[_] = match topology {
        _ if choice == TransportChoice::Shm => &[],
        Topology::OneGpu | Topology::NvLink => &[Fabric::NvLink],
        Topology::Unknown => &[Fabric::NvLink, Fabric::Pcie],
        Topology::Pcie => &[Fabric::Pcie],
    };
    let on_host = (choice != TransportChoice::Peer).then_some(Fabric::Host);
    on_gpus.iter().copied().chain(on_host).collect()
}

/// The index of the least geometric mean, so that both sizes count alike.
fn fastest(timed: &[(Fabric, Times)]) -> Option<usize> {
    let cost = |&index: &usize| timed[index].1.iter().map(|it| it.as_nanos()).product::<u128>();
    (0..timed.len()).min_by_key(cost)
}

fn describe(timed: &[(Fabric, Times)]) -> String {
    let sizes = list(TIMED_BYTES.iter().map(|bytes| format!("{} KiB", bytes >> 10)));
    let each = timed.iter().map(|(fabric, times)| {
        let times = list(times.iter().map(|time| format!("{:.1}", time.as_secs_f64() * 1e6)));
        format!("{times} us {fabric}")
    });
    format!("sums of {sizes} took {}", Vec::from_iter(each).join(", "))
}

fn explain_probe(fabric: Fabric, reason: Error) -> Error {
    match fabric {
        Fabric::Host => reason,
        _ => Error::environment(format!(
            "{reason}, although the driver offers peer access; an IOMMU or PCIe ACS often causes this"
        )),
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    Vec::from_iter(items).join(" and ")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn neither_size_outweighs_the_other() {
        let best = |times: &[[u64; 2]]| {
            let timed = |it: &[u64; 2]| (Fabric::Pcie, it.map(Duration::from_micros));
            fastest(&Vec::from_iter(times.iter().map(timed)))
        };
        assert_eq!(best(&[[5, 60], [7, 55]]), Some(0));
        assert_eq!(best(&[[5, 400], [7, 55]]), Some(1));
        assert_eq!(best(&[[7, 55], [7, 55]]), Some(0));
        assert_eq!(best(&[]), None);
    }
}
