//! The `peer` and `shm` transports: our kernels push into the other members' mailboxes, which lie
//! in GPU memory or in host memory.

mod buffers;
mod choice;
mod launches;
mod links;
mod monitor;
mod plan_cache;
mod probe;

use std::sync::{Arc, Mutex, Weak};

pub(super) use choice::choose;
use launches::Launches;
use links::Links;
use mdtrt_kernels::{FAILED, REVOKED};
use monitor::Monitor;
use plan_cache::PlanCache;

use super::gemm::Multiplier;
use super::lease::Lease;
use crate::health::Health;
use crate::rendezvous::Mesh;
use crate::transport::{StaleGraphs, Transport};
use crate::{Call, CallLayout, Collective, Result, Stream};

pub(super) struct PeerTransport {
    links: Lease<Links>,
    monitor: Arc<Monitor>,
    cache: Mutex<PlanCache>,
}

impl PeerTransport {
    pub fn new(links: Links, mesh: Mesh, health: Arc<Health>) -> Result<Self> {
        let monitor = Arc::new(Monitor::new(&links, &mesh, health.clone()));
        let watch = mesh.watch(monitor.clone(), health)?;
        Ok(Self {
            links: Lease::new(links.module.context(), links, watch)?,
            monitor,
            cache: Mutex::default(),
        })
    }
}

impl Transport for PeerTransport {
    fn name(&self) -> &'static str {
        self.links.resources().planner.fabric.transport()
    }

    fn algorithm(&self, layout: &CallLayout) -> &'static str {
        match layout.desc.collective {
            _ if self.links.resources().planner.plan(layout).two_shot => "two-shot",
            Collective::AllReduce(_) => "one-shot",
            _ => "push",
        }
    }

    fn run(&self, call: &Call, stream: Stream) -> Result<()> {
        self.monitor.check()?;
        self.links.queue(stream, |links| {
            // Waiting for another thread here would hide that two calls run at once.
            let (mut cache, mut uncached) = (self.cache.try_lock().ok(), None);
            let launches = match &mut cache {
                Some(cache) => cache.get(links, call)?,
                None => uncached.insert(Launches::new(links, call)?),
            };
            // SAFETY: the launches are those of the call's layout, and this is within the lease.
            unsafe {
                match call.desc.fusion.has_gemm && call.piece_bytes() > 0 {
                    true => launches.queue(links, &multiply(links, call, stream)?, stream),
                    false => launches.queue(links, call, stream),
                }
            }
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

/// Queues the GEMM of `call` where the sum will be, since a lane reads its input before it writes
/// there. Returns the call with that as its x.
///
/// # Safety
/// This must run within the lease on `links`.
unsafe fn multiply<'a>(links: &Links, call: &Call<'a>, stream: Stream) -> Result<Call<'a>> {
    let call = call.with_x(call.buffer(call.result()));
    // SAFETY: the caller's promise. The workspace is the channel's, whose calls run in turn.
    let queue =
        || unsafe { Multiplier::of(&links.module)?.queue(&call, links.workspace()?, stream) };
    links.module.context().aside(queue).map(|()| call)
}
