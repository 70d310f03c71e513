//! How a group agrees on where its mailboxes lie: on its GPUs, which is `peer`, or on the host,
//! which is `shm`. Both give the same bits, so a clock may decide.

use std::sync::Arc;

use log::Level;
use mdtrt_kernels::SLOTS;

use super::Links;
use super::probe::{self, TIMED_BYTES, Times};
use crate::gpu::Gpu;
use crate::gpu::cuda::Module;
use crate::gpu::plan::Fabric;
use crate::gpu::topology::Topology;
use crate::rendezvous::Mesh;
use crate::{ChannelKey, Error, Result, Settings, TransportChoice, settings};

/// The links that serve the group best, among those that the settings allow. All members get the
/// same inner error, which says why none does. Runs within the module's context.
pub(in crate::gpu) fn choose(
    mesh: &mut Mesh,
    key: &ChannelKey,
    module: &Arc<Module>,
    gpus: &[Gpu],
    settings: &Settings,
) -> Result<Result<Links>> {
    if !mesh.is_local() {
        return Ok(Err(Error::environment("its ranks are on several machines")));
    } else if gpus.len() > SLOTS as usize {
        return Ok(Err(Error::environment(format!("it has more than {SLOTS} ranks"))));
    }
    let topology = Topology::of(mesh, module.context().device()?, gpus, settings)?;
    let (rivals, fallback) = candidates(settings.transport, topology);

    let (mut working, mut broken, mut failures) = (Vec::new(), Vec::new(), Vec::new());
    for &fabric in rivals.iter().chain(&fallback) {
        let is_hopeless = fabric != Fabric::Host && !failures.is_empty();
        if is_hopeless || (Some(fabric) == fallback && !working.is_empty()) {
            continue;
        }
        let mut links = match Links::new(mesh, key, module, gpus, fabric, settings)? {
            Ok(links) => links,
            Err(reason) => {
                failures.push((fabric, reason));
                continue;
            }
        };
        // Streams of one GPU may share a queue, so calls of the library's own could wait in vain.
        let is_timed = rivals.len() > 1 && (fabric != Fabric::Host || !working.is_empty());
        match topology {
            Topology::OneGpu => working.push((links, Times::default())),
            _ => match probe::run(mesh, &mut links, is_timed)? {
                Ok(times) => working.push((links, times)),
                Err(reason) => {
                    failures.push((fabric, explain_probe(fabric, reason)));
                    broken.push(links);
                }
            },
        }
    }

    let failures = list(failures.iter().map(|(fabric, reason)| match settings.transport {
        TransportChoice::Auto => format!("{} does not work ({reason})", fabric.transport()),
        _ => reason.to_string(),
    }));
    let timed: Vec<_> = working.iter().map(|(it, times)| (it.planner.fabric, *times)).collect();
    let Some(best) = fastest(&timed) else { return Ok(Err(Error::environment(failures))) };
    let (mut links, _) = working.remove(best);
    let fabric = links.planner.fabric;
    let reason = match fabric {
        _ if timed.len() > 1 => format!("it was the fastest: {}", describe(&timed)),
        Fabric::Host if failures.is_empty() => format!("{} is shm", settings::TRANSPORT),
        Fabric::Host => failures,
        _ => "its GPUs reach each other's memory".into(),
    };
    log::log!(
        // Many GPUs have no peer access, but one that loses data is a fault of the machine.
        if broken.is_empty() { Level::Info } else { Level::Warn },
        "rank {}: group {:?} uses the {} transport {}, with at most {} warps a rank, because {reason}",
        mesh.rank(),
        mesh.members(),
        fabric.transport(),
        if fabric == Fabric::Host { "through host memory".into() } else { topology.to_string() },
        links.planner.warps,
    );
    links.keep(broken.into_iter().chain(working.into_iter().map(|(links, _)| links)));
    // This last round keeps any kernel from waiting while a peer still sets up.
    mesh.all_gather(&())?;
    Ok(Ok(links))
}

/// The fabrics that are timed against each other, and the one to try if none of them works.
fn candidates(choice: TransportChoice, topology: Topology) -> (&'static [Fabric], Option<Fabric>) {
    use Fabric::{Host, NvLink, Pcie};
    match (choice, topology) {
        (TransportChoice::Shm, _) => (&[Host], None),
        (TransportChoice::Peer, Topology::OneGpu | Topology::NvLink) => (&[NvLink], None),
        (TransportChoice::Peer, Topology::Unknown) => (&[NvLink, Pcie], None),
        (TransportChoice::Peer, Topology::Pcie) => (&[Pcie], None),
        (_, Topology::OneGpu | Topology::NvLink) => (&[NvLink], Some(Host)),
        (_, Topology::Unknown) => (&[NvLink, Pcie, Host], None),
        (_, Topology::Pcie) => (&[Pcie, Host], None),
    }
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
