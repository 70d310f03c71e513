//! The `nccl` transport: NCCL moves and reduces, and our kernels rearrange and normalise.

mod communicator;
mod exit;
mod keeper;
mod ledger;
mod library;
mod monitor;
mod schedule;
mod window;

use std::sync::{Arc, Mutex, Weak};

use communicator::Communicator;
use keeper::Kept;
use library::Id;
pub(crate) use library::Nccl;
use mdtrt_kernels::{CopyParams, Region};
use monitor::Monitor;
use schedule::{Reduction, Step, Transfer};
use window::WINDOW_BYTES;

use super::cuda::Module;
use super::gemm::Multiplier;
use super::launch::{Launch, address, copy, local_route, run_bytes};
use super::lease::Lease;
use super::plan::{Fabric, Planner};
use super::{Gpu, agree};
use crate::health::Health;
use crate::rendezvous::Mesh;
use crate::transport::{StaleGraphs, Transport};
use crate::{Buffer, Call, Error, Gemm, ReduceOp, Result, Settings, Stream, lock, settings};

pub(super) struct NcclTransport {
    kept: Lease<Kept>,
    monitor: Arc<Monitor>,
    /// For the norm, which this member runs alone.
    planner: Planner,
    /// A communicator takes calls from one thread at a time.
    turn: Mutex<()>,
}

impl NcclTransport {
    /// Runs within the module's context. `gpu` is this member's.
    pub fn connect(
        mut mesh: Mesh,
        module: &Arc<Module>,
        gpu: &Gpu,
        health: Arc<Health>,
        settings: &Settings,
    ) -> Result<Self> {
        let (communicator, id) = prepare(&mut mesh, module, settings)?;
        let (members, page) = (mesh.members().to_vec(), communicator.page.words());
        let monitor = Arc::new(Monitor::new(members, mesh.rank(), page, health.clone(), settings));
        let watch = mesh.watch(monitor.clone(), health)?;
        let kept = Lease::new(module.context(), keeper::start(communicator, id, &monitor)?, watch)?;
        let planner = Planner {
            members: 1,
            warps: gpu.resident_warps,
            has_clusters: gpu.has_clusters,
            fabric: Fabric::NvLink,
            oneshot_bytes: None,
        };
        Ok(Self { kept, monitor, planner, turn: Mutex::default() })
    }

    pub fn nccl(&self) -> &Nccl {
        self.kept.resources().communicator.nccl()
    }

    /// Runs `queue` in this thread's turn, within the lease and [`Context::aside`], while the
    /// monitor watches. It is told whether the stream is being captured.
    ///
    /// [`Context::aside`]: super::cuda::Context::aside
    fn watched(
        &self,
        call: &Call,
        stream: Stream,
        queue: impl FnOnce(&Communicator, bool) -> Result<()>,
    ) -> Result<()> {
        let _turn = lock(&self.turn);
        self.monitor.health.check()?;
        self.kept.queue(stream, |Kept { communicator: on, .. }, is_captured| {
            on.module.context().aside(|| {
                self.monitor.queue(call, is_captured, |ticket| {
                    on.page.queue_store(ticket, stream)?;
                    queue(on, is_captured)?;
                    on.page.queue_store(0, stream)
                })
            })
        })
    }

    /// # Safety
    /// `call` must be validated, and this must run within `watched`.
    unsafe fn queue(&self, on: &Communicator, call: &Call, stream: Stream) -> Result<()> {
        // SAFETY: the steps use the call's tensors and the leased staging buffer.
        unsafe {
            on.scheduler.call(call, &mut |step| on.queue(step, stream))?;
            self.finish(on, &Call { input: call.sum(), ..*call }, stream)
        }
    }

    /// Makes the outputs from the sum, which is the input of `summed`.
    ///
    /// # Safety
    /// As for `queue`.
    unsafe fn finish(&self, on: &Communicator, summed: &Call, stream: Stream) -> Result<()> {
        let bytes = summed.piece_bytes();
        let [input, output] = [summed.input, summed.output]
            .map(|buffer| Region { address: address(buffer), ..Region::default() });
        // SAFETY: a local route has no addresses, and a lane reads its input before it writes there.
        unsafe {
            match summed.norm {
                Some(_) if bytes > 0 => {
                    let rows = summed.outer as u64;
                    let plan = &self.planner.plan(summed.collective, rows, run_bytes(summed));
                    let route = local_route(summed.dtype, plan);
                    Launch::new(summed, plan, route)?.queue(&on.module, summed, stream)
                }
                None if input.address != output.address => {
                    copy(&on.module, &CopyParams { input, output, bytes: bytes as u64 }, 1, stream)
                }
                _ => Ok(()),
            }
        }
    }
}

/// Does all that can fail before NCCL waits for anyone, and gives every member one verdict on it.
fn prepare(
    mesh: &mut Mesh,
    module: &Arc<Module>,
    settings: &Settings,
) -> Result<(Communicator, Id)> {
    let mine = Nccl::find(settings).and_then(|nccl| {
        if !module.context().is_primary()? {
            return Err(Error::environment(
                "NCCL works only in a GPU's primary context; use cudaSetDevice or \
                 cuDevicePrimaryCtxRetain instead of cuCtxCreate",
            ));
        }
        Communicator::new(nccl, module.clone(), mesh.index(), mesh.members().len())
    });
    let version = mine.as_ref().map(|mine| mine.nccl().version).map_err(Error::clone);
    let (versions, mine) = (agree(mesh, version)??, mine?);
    if let Some(odd) = versions.iter().position(|version| *version != versions[0]) {
        let [first, other] = [0, odd]
            .map(|index| format!("rank {} has NCCL {}", mesh.members()[index], versions[index]));
        let remedy = format!("set {} to one version on all", settings::NCCL);
        return Err(Error::environment(format!("{first} but {other}; {remedy}")));
    }
    let id = if mesh.index() == 0 { mine.nccl().new_id() } else { Ok(Id::default()) };
    Ok((mine, agree(mesh, id)??[0]))
}

impl Transport for NcclTransport {
    fn name(&self) -> &'static str {
        "nccl"
    }

    fn run(&self, call: &Call, stream: Stream) -> Result<()> {
        // SAFETY: the channel has validated the call.
        self.watched(call, stream, |on, _| unsafe { self.queue(on, call, stream) })
    }

    fn run_gemm(&self, gemm: &Gemm, call: &Call, stream: Stream) -> Result<()> {
        // SAFETY: the channel has validated both. The lease keeps the window and the staging
        // buffer, and each user of either ends before the next begins.
        self.watched(call, stream, |on, is_captured| unsafe {
            let (multiplier, workspace) = (Multiplier::of(&on.module)?, on.scheduler.staging.start);
            // Loading cuBLASLt or its kernels can outlast the notice that an abort gives.
            self.monitor.health.check()?;
            let multiply = |gemm: &Gemm, call: &Call| {
                multiplier.queue(gemm, call, workspace, stream).and(self.monitor.health.check())
            };
            let rank = call.group.members()[on.scheduler.index];
            let window = lock(&on.window).open(on, rank, is_captured)?;
            let fitting = WINDOW_BYTES / call.dtype.bytes(call.inner);
            let Some(window) = window.filter(|_| fitting > 0) else {
                multiply(gemm, call)?;
                return self.queue(on, call, stream);
            };
            (0..call.outer).step_by(fitting).try_for_each(|first| {
                let (gemm, piece) = gemm.rows(call, first..call.outer.min(first + fitting));
                let bytes = piece.piece_bytes();
                let piece = Call { input: Buffer::new(window as *const _, bytes), ..piece };
                multiply(&gemm, &piece)?;
                let sum = Reduction { dtype: call.dtype, op: ReduceOp::Sum };
                on.queue(
                    Step::AllReduce(Transfer { from: window, to: window, bytes }, sum),
                    stream,
                )?;
                self.finish(on, &piece, stream)
            })
        })
    }

    fn revoke(&self) -> Option<Weak<dyn StaleGraphs>> {
        self.monitor.revoke();
        Some(Arc::downgrade(&self.monitor) as _)
    }
}
