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
use monitor::Monitor;
use schedule::{Reduction, Step, Transfer};
use watchdog::Watched;
use window::{LEAST_WINDOWED_BYTES, WINDOW_BYTES, Window};

use super::cuda::Module;
use super::gemm::{GemmRunner, Interconnect, Overlap, Workspace};
use super::keep_alive::KeepAlive;
use super::local::Epilogue;
use super::{Gpu, agree, shares_contexts, shares_gpus};
use crate::health::Health;
use crate::rendezvous::Mesh;
use crate::transport::{StaleGraphs, Transport};
use crate::{Buffer, Call, Error, Operand, ReduceOp, Result, Settings, Stream, lock, settings};

/// On a shared GPU, the waiting blocks of a sum this large would take multiprocessors from the other
/// ranks' GEMMs. So a call's first sum waits until all have multiplied its rows.
const LEAST_CROWDING_BYTES: usize = 1 << 20;

pub(super) struct NcclTransport {
    watched: KeepAlive<Watched>,
    monitor: Arc<Monitor>,
    epilogue: Epilogue,
    overlap: Overlap,
    window: Window,
    shares_gpus: bool,
    /// A communicator takes calls from one thread at a time.
    lock: Mutex<()>,
}

impl NcclTransport {
    /// Runs within the module's context.
    pub fn connect(
        mut mesh: Mesh,
        module: &Arc<Module>,
        gpus: &[Gpu],
        health: Arc<Health>,
        settings: &Settings,
    ) -> Result<Self> {
        // Freeing waits for the context's kernels, and meanwhile holds up the launches that they
        // wait for. So it must not come upon such ranks later.
        if shares_contexts(gpus) {
            watchdog::free_closed();
        }
        let (communicator, id) = prepare(&mut mesh, module, settings)?;
        let (members, page) = (mesh.members().to_vec(), communicator.page.words());
        let monitor = Arc::new(Monitor::new(members, mesh.rank(), page, health.clone(), settings));
        let link = if mesh.is_local() {
            Interconnect::NcclOnOneMachine
        } else {
            Interconnect::NcclOverNetwork
        };
        let index = mesh.index();
        let (overlap, window) = (Overlap::new(link, gpus, index), Window::new(mesh.is_local()));
        let watch = mesh.watch(monitor.clone(), health)?;
        let watched =
            KeepAlive::new(module.context(), watchdog::start(communicator, id, &monitor)?, watch)?;
        let epilogue = Epilogue::new(module, gpus[index].resident_warps);
        let shares_gpus = shares_gpus(gpus);
        Ok(Self {
            watched,
            monitor,
            epilogue,
            overlap,
            window,
            shares_gpus,
            lock: Mutex::default(),
        })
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
        on: &Arc<Communicator>,
        guard: &mut Guard,
        call: &Call,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller's promise. The steps use the call's tensors, and the window and the
        // staging buffer, which the `KeepAlive` keeps. Each user of those ends before the next begins.
        unsafe {
            let is_fused = call.desc.fusion.is_some();
            let in_place = if is_fused { call.with_x(call.buffer(call.result())) } else { *call };
            if !call.desc.fusion.has_gemm || call.piece_bytes() == 0 {
                on.scheduler.call(call, &mut |step| guard.queue(step))?;
                return self.epilogue.queue(&on.module, &in_place, stream);
            }
            let runner = GemmRunner::of(&on.module)?;
            let workspace = Workspace { address: on.scheduler.staging.start, spare: &on.spare };
            // Loading cuBLASLt or its kernels can outlast the notice that an abort gives.
            self.monitor.health.check()?;
            let multiply = |rows: &Call, room, stream| {
                runner.queue(rows, workspace, room, stream).and(self.monitor.health.check())
            };
            // In place and aligned, so without the staging buffer, which the next GEMM is using.
            let mut sum = |rows: &Call, _| {
                let (x, bytes) = (rows.address(Operand::X), rows.piece_bytes());
                let sum = Reduction { dtype: call.desc.dtype, op: ReduceOp::Sum };
                if self.shares_gpus && bytes >= LEAST_CROWDING_BYTES {
                    guard.gather_alone()?;
                }
                guard.queue(Step::AllReduce(Transfer { from: x, to: x, bytes }, sum))
            };
            let finish = |rows: &Call, stream| self.epilogue.queue(&on.module, rows, stream);
            let mut queue =
                |rows: &Call| self.overlap.queue(rows, stream, multiply, &mut sum, finish);
            let rank = call.group.members()[on.scheduler.index];
            let window = self.window.open(on, &self.monitor.health, rank)?;
            // Making a stream any sooner could wait for a member that waits in the window's set-up.
            self.overlap.open(on.module.context())?;
            let fitting = WINDOW_BYTES / call.run_bytes();
            let pays = fitting > 0 && call.piece_bytes() >= LEAST_WINDOWED_BYTES;
            let Some(window) = window.filter(|_| pays) else { return queue(&in_place) };
            (0..call.outer).step_by(fitting).try_for_each(|first| {
                call.with_rows(first..call.outer.min(first + fitting), |rows| {
                    queue(&rows.with_x(Buffer::new(window as *const _, rows.piece_bytes())))
                })
            })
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
