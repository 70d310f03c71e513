//! The `peer` and `shm` transports: our kernels push into the other members' mailboxes, which lie
//! in GPU memory or in host memory.

mod buffers;
mod choice;
mod header;
mod links;
mod monitor;
mod probe;

use std::sync::{Arc, Weak};

pub(super) use choice::choose;
use links::Links;
use mdtrt_kernels::{FAILED, REVOKED};
use monitor::Monitor;

use super::gemm::Multiplier;
use super::launch::{Launch, run_bytes};
use super::lease::Lease;
use crate::health::Health;
use crate::rendezvous::Mesh;
use crate::transport::{StaleGraphs, Transport};
use crate::{Call, Collective, Gemm, Header, Result, Stream};

pub(super) struct PeerTransport {
    links: Lease<Links>,
    monitor: Arc<Monitor>,
}

impl PeerTransport {
    pub fn new(links: Links, mesh: Mesh, health: Arc<Health>) -> Result<Self> {
        let monitor = Arc::new(Monitor::new(&links, &mesh, health.clone()));
        let watch = mesh.watch(monitor.clone(), health)?;
        Ok(Self { links: Lease::new(links.module.context(), links, watch)?, monitor })
    }
}

impl Transport for PeerTransport {
    fn name(&self) -> &'static str {
        self.links.resources().planner.fabric.transport()
    }

    fn algorithm(&self, call: &Header) -> &'static str {
        let row_bytes = call.dtype.bytes(call.inner as usize) as u64;
        let plan = self.links.resources().planner.plan(call.collective, call.outer, row_bytes);
        match call.collective {
            _ if plan.two_shot => "two-shot",
            Collective::AllReduce(_) | Collective::AllReduceRmsNorm => "one-shot",
            _ => "push",
        }
    }

    fn run(&self, call: &Call, stream: Stream) -> Result<()> {
        self.run_again(call, &mut None, stream)
    }

    fn run_again(&self, call: &Call, kept: &mut Option<Launches>, stream: Stream) -> Result<()> {
        self.monitor.check()?;
        self.links.queue(stream, |links, _| {
            let launches = match kept {
                Some(launches) => launches,
                None => kept.insert(Launches::new(links, call, links.waiting_blocks)?),
            };
            // SAFETY: the call is validated and like the launches' own, and this is within the lease.
            unsafe { launches.queue(links, call, stream) }
        })
    }

    /// The product goes where the sum will be: a lane reads its input before it writes there.
    fn run_gemm(&self, gemm: &Gemm, call: &Call, stream: Stream) -> Result<()> {
        self.monitor.check()?;
        // SAFETY: as in `run_again`. The workspace is the channel's, whose calls run in turn.
        self.links.queue(stream, |links, _| unsafe {
            links.module.context().aside(|| {
                Multiplier::of(&links.module)?.queue(gemm, call, links.workspace()?, stream)
            })?;
            if links.planner.members == 1 && call.norm.is_none() {
                return Ok(());
            }
            // On a shared GPU, waiting blocks could also keep out the others' products.
            let waiting_blocks = if links.shares_gpus { 1 } else { links.waiting_blocks };
            Launches::new(links, call, waiting_blocks)?.queue(links, call, stream)
        })
    }

    fn refresh(&self) {
        let _ = self.monitor.check();
    }

    fn halt(&self) {
        // This fails if the context has, and then no graph runs either.
        let _ = self.links.resources().close(FAILED);
    }

    fn revoke(&self) -> Option<Weak<dyn StaleGraphs>> {
        if let Err(error) = self.links.resources().close(REVOKED) {
            log::warn!("graphs captured before the rebinding may still run: {error}");
        }
        Some(Arc::downgrade(&self.monitor) as _)
    }
}

/// The kernels of a call.
pub(crate) struct Launches {
    /// One warp, which sends only the call's signature, and ends once all members have arrived.
    roll_call: Option<Launch>,
    whole: Launch,
}

impl Launches {
    /// There is a roll call if the grid exceeds `waiting_blocks`.
    fn new(links: &Links, call: &Call, waiting_blocks: u32) -> Result<Self> {
        let plan = |row_bytes| links.planner.plan(call.collective, call.outer as u64, row_bytes);
        let whole = &plan(run_bytes(call));
        let (mut route, mut roll_call) = (links.route(call, whole), None);
        if route.members > 1 && whole.grid.blocks * whole.grid.height > waiting_blocks {
            let (empty, plan) = (&Call { inner: 0, ..*call }, &plan(0));
            roll_call = Some(Launch::new(empty, plan, links.route(call, plan))?);
            route.is_counted = 1;
        }
        Ok(Self { roll_call, whole: Launch::new(call, whole, route)? })
    }

    /// # Safety
    /// `call` must be validated, and differ only in its tag and addresses from the one that these
    /// were made for. This must run within the lease on the same `links`.
    unsafe fn queue(&mut self, links: &Links, call: &Call, stream: Stream) -> Result<()> {
        let mut queue = |launch: &mut Launch| {
            header::set_tag(launch.route_mut(), call.tag);
            // SAFETY: the lease enters the context, and keeps the links, which were sized for their
            // planner. The roll call touches no tensor.
            unsafe { launch.queue(&links.module, call, stream) }
        };
        self.roll_call.as_mut().map_or(Ok(()), &mut queue)?;
        queue(&mut self.whole)
    }
}
