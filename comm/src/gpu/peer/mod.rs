//! The `peer` and `shm` transports: our kernels push into the other members' mailboxes, which lie
//! in GPU memory or in host memory.

mod choice;
mod launches;
mod links;
mod mappings;
mod monitor;
mod plan_cache;
mod probe;

use std::sync::{Arc, Mutex, Weak};

pub(super) use choice::choose;
use launches::Launches;
use links::PeerBuffers;
use mdtrt_kernels::{FAILED, REVOKED};
use monitor::Monitor;
use plan_cache::PlanCache;

use super::gemm::GemmRunner;
use super::keep_alive::KeepAlive;
use crate::health::Health;
use crate::rendezvous::Mesh;
use crate::transport::{StaleGraphs, Transport};
use crate::{Call, CallLayout, Collective, Result, Stream};

pub(super) struct PeerTransport {
    buffers: KeepAlive<PeerBuffers>,
    monitor: Arc<Monitor>,
    cache: Mutex<PlanCache>,
}

impl PeerTransport {
    pub fn new(buffers: PeerBuffers, mesh: Mesh, health: Arc<Health>) -> Result<Self> {
        let monitor = Arc::new(Monitor::new(&buffers, &mesh, health.clone()));
        let watch = mesh.watch(monitor.clone(), health)?;
        Ok(Self {
            buffers: KeepAlive::new(buffers.module.context(), buffers, watch)?,
            monitor,
            cache: Mutex::default(),
        })
    }
}

impl Transport for PeerTransport {
    fn name(&self) -> &'static str {
        self.buffers.resources().planner.fabric.transport()
    }

    fn algorithm(&self, layout: &CallLayout) -> &'static str {
        match layout.desc.collective {
            _ if self.buffers.resources().planner.plan(layout).two_shot => "two-shot",
            Collective::AllReduce(_) => "one-shot",
            _ => "push",
        }
    }

    fn run(&self, call: &Call, stream: Stream) -> Result<()> {
        self.monitor.check()?;
        self.buffers.queue(stream, |buffers| {
            // Waiting for another thread here would hide that two calls run at once.
            let (mut cache, mut uncached) = (self.cache.try_lock().ok(), None);
            let launches = match &mut cache {
                Some(cache) => cache.get(buffers, call)?,
                None => uncached.insert(Launches::new(buffers, call)?),
            };
            // SAFETY: the launches are those of the call's layout, and this is within the `KeepAlive`.
            unsafe {
                match call.desc.fusion.has_gemm && call.piece_bytes() > 0 {
                    true => launches.queue(buffers, &multiply(buffers, call, stream)?, stream),
                    false => launches.queue(buffers, call, stream),
                }
            }
        })
    }

    fn refresh(&self) {
        let _ = self.monitor.check();
    }

    fn halt(&self) {
        // This fails if the context has, and then no graph runs either.
        let _ = self.buffers.resources().close(FAILED);
    }

    fn revoke(&self) -> Option<Weak<dyn StaleGraphs>> {
        if let Err(error) = self.buffers.resources().close(REVOKED) {
            log::warn!("graphs captured before the rebinding may still run: {error}");
        }
        Some(Arc::downgrade(&self.monitor) as _)
    }
}

/// Queues the GEMM of `call` where the sum will be, since a lane reads its input before it writes
/// there. Returns the call with that as its x.
///
/// # Safety
/// This must run within the `KeepAlive` of `buffers`.
unsafe fn multiply<'a>(buffers: &PeerBuffers, call: &Call<'a>, stream: Stream) -> Result<Call<'a>> {
    let call = call.with_x(call.buffer(call.result()));
    // SAFETY: the caller's promise. The workspace is the channel's, whose calls run in turn.
    let queue =
        || unsafe { GemmRunner::of(&buffers.module)?.queue(&call, buffers.workspace()?, stream) };
    buffers.module.context().with_relaxed_capture(queue).map(|()| call)
}
