//! The `nccl` transport: NCCL moves and reduces, and our kernels check, rearrange and normalise.

mod communicator;
mod exit;
mod guard;
mod library;
mod monitor;
mod progress;
mod schedule;
mod watchdog;
mod window;

use std::sync::{Arc, Mutex, Weak};

use communicator::Communicator;
use guard::Guard;
use library::Id;
pub(crate) use library::Nccl;
use mdtrt_kernels::{CopyParams, Route};
use monitor::Monitor;
use schedule::{Reduction, Step, Transfer};
use watchdog::Watched;
use window::WINDOW_BYTES;

use super::cuda::Module;
use super::gemm::GemmRunner;
use super::keep_alive::KeepAlive;
use super::launch::Launch;
use super::local::{add_bias, contiguous, copy};
use super::plan::{Fabric, Planner};
use super::{Gpu, agree};
use crate::health::Health;
use crate::rendezvous::Mesh;
use crate::transport::{StaleGraphs, Transport};
use crate::{Buffer, Call, Error, Operand, ReduceOp, Result, Settings, Stream, lock, settings};

pub(super) struct NcclTransport {
    watched: KeepAlive<Watched>,
    monitor: Arc<Monitor>,
    /// For the norm, which this member runs alone.
    planner: Planner,
    /// A communicator takes calls from one thread at a time.
    lock: Mutex<()>,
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
        let watched =
            KeepAlive::new(module.context(), watchdog::start(communicator, id, &monitor)?, watch)?;
        let planner = Planner {
            members: 1,
            warps: gpu.resident_warps,
            has_clusters: gpu.has_clusters,
            fabric: Fabric::NvLink,
            oneshot_bytes: None,
        };
        Ok(Self { watched, monitor, planner, lock: Mutex::default() })
    }

    pub fn nccl(&self) -> &Nccl {
        self.watched.resources().communicator.nccl()
    }

    fn close_guard(&self) {
        if let Err(error) = guard::close(&self.watched.resources().communicator) {
            log::warn!("the graphs of a channel that has ended may still send: {error}");
        }
    }

    /// Queues all of `call` that lies between the guard's two kernels.
    ///
    /// # Safety
    /// This must run under the lock, within the `KeepAlive` and [`CudaContext::with_relaxed_capture`].
    ///
    /// [`CudaContext::with_relaxed_capture`]: super::cuda::CudaContext::with_relaxed_capture
    unsafe fn queue(
        &self,
        on: &Communicator,
        guard: &mut Guard,
        call: &Call,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller's promise. The steps use the call's tensors, and the window and the
        // staging buffer, which the `KeepAlive` keeps. Each user of those ends before the next begins.
        unsafe {
            let is_fused = call.desc.fusion.is_some();
            let in_place = if is_fused { call.with_x(call.buffer(call.result())) } else { *call };
            let sum = |guard: &mut Guard, call: &Call| {
                on.scheduler.call(call, &mut |step| guard.queue(step))?;
                self.finish(on, &in_place, stream)
            };
            if !call.desc.fusion.has_gemm || call.piece_bytes() == 0 {
                return sum(guard, call);
            }
            let (runner, workspace) = (GemmRunner::of(&on.module)?, on.scheduler.staging.start);
            // Loading cuBLASLt or its kernels can outlast the notice that an abort gives.
            self.monitor.health.check()?;
            let multiply = |call: &Call| {
                runner.queue(call, workspace, stream).and(self.monitor.health.check())
            };
            let window = lock(&on.window).open(on, call.group.members()[on.scheduler.index])?;
            let fitting = WINDOW_BYTES / call.run_bytes();
            let Some(window) = window.filter(|_| fitting > 0) else {
                multiply(&in_place)?;
                return sum(guard, &in_place);
            };
            (0..call.outer).step_by(fitting).try_for_each(|first| {
                call.with_rows(first..call.outer.min(first + fitting), |rows| {
                    let bytes = rows.piece_bytes();
                    let rows = &rows.with_x(Buffer::new(window as *const _, bytes));
                    multiply(rows)?;
                    let sum = Reduction { dtype: call.desc.dtype, op: ReduceOp::Sum };
                    guard.queue(Step::AllReduce(
                        Transfer { from: window, to: window, bytes },
                        sum,
                    ))?;
                    self.finish(on, rows, stream)
                })
            })
        }
    }

    /// Makes the outputs of a fused call from the sum, which is the x of `summed`.
    ///
    /// # Safety
    /// As for `queue`.
    unsafe fn finish(&self, on: &Communicator, summed: &Call, stream: Stream) -> Result<()> {
        let (fusion, bytes) = (&summed.desc.fusion, summed.piece_bytes() as u64);
        if !fusion.is_some() || bytes == 0 {
            return Ok(());
        }
        let [input, output] = [Operand::X, Operand::Y].map(|it| contiguous(summed.address(it)));
        // SAFETY: a route with one member has no addresses, and a lane reads its input before it
        // writes there.
        unsafe {
            if fusion.norm.is_some() {
                let plan = &self.planner.plan(summed);
                let alone = Route {
                    members: 1,
                    lines_per_rank: plan.lines_per_rank,
                    first_slots: 1,
                    ..Route::default()
                };
                return Launch::new(summed, plan, alone)?.queue(&on.module, summed, stream);
            }
            if input.address != output.address {
                copy(&on.module, &CopyParams { input, output, bytes }, 1, stream)?;
            }
            add_bias(&on.module, summed, stream)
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
        let _locked = lock(&self.lock);
        self.monitor.check().and(self.monitor.health.check())?;
        self.monitor.progress.remember(&call.group);
        self.watched.queue(stream, |Watched { communicator: on, .. }| {
            let mut guard = Guard::new(on, call, stream);
            let header = guard.params().header;
            // SAFETY: this is under the lock, within the `KeepAlive` and `with_relaxed_capture`.
            let queue = || unsafe {
                guard.begin()?;
                self.monitor.check_presence()?;
                self.queue(on, &mut guard, call, stream)?;
                guard.end()
            };
            on.module.context().with_relaxed_capture(|| self.monitor.queue(header, queue))
        })
    }

    fn refresh(&self) {
        let _ = self.monitor.check();
    }

    fn halt(&self) {
        self.monitor.progress.halt();
        self.close_guard();
    }

    fn revoke(&self) -> Option<Weak<dyn StaleGraphs>> {
        self.monitor.progress.revoke();
        self.close_guard();
        Some(Arc::downgrade(&self.monitor) as _)
    }
}
