//! One member's NCCL communicator with its buffers, and the steps that it queues.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Arc, Mutex};

use super::library::{Comm, Config, IN_PROGRESS, Id, Nccl, SUCCESS};
use super::schedule::{Reduction, Scheduler, Step, Transfer};
use super::window::Registration;
use super::{exit, guard};
use crate::gpu::cuda::{Capture, HostPage, Module, PrivateStream, Scratch, fill};
use crate::gpu::gemm::{Spare, WORKSPACE_BYTES};
use crate::gpu::local::{copy, map};
use crate::health::Health;
use crate::{Buffer, DataType, Error, ReduceOp, Result, Stream, lock};

const STAGING_BYTES: usize = 48 << 20;
const _: () = assert!(STAGING_BYTES >= WORKSPACE_BYTES, "GEMMs use it as their workspace");
/// `ncclUint8`, for data that only moves.
const BYTE: c_int = 1;

pub(super) struct Communicator {
    pub module: Arc<Module>,
    pub scheduler: Scheduler,
    /// The address of the guard's state.
    pub guard_state: u64,
    /// Where the guard reports.
    pub page: HostPage,
    /// Locked during its set-up, so that `free` waits for that.
    pub window: Mutex<Registration>,
    pub spare: Spare,
    /// For set-up. Making a stream can wait for the context's kernels, so this is made before any runs.
    pub stream: PrivateStream,
    nccl: Nccl,
    /// NCCL writes this early in `join`, so that another thread can abort that.
    handle: AtomicPtr<c_void>,
    has_tried_joining: AtomicBool,
    _memory: Scratch,
}

impl Communicator {
    /// Allocates, and does not communicate.
    pub fn new(nccl: Nccl, module: Arc<Module>, index: usize, members: usize) -> Result<Self> {
        let memory = Scratch::new(module.context(), STAGING_BYTES + guard::STATE_BYTES)?;
        let start = memory.addresses().start;
        let guard_state = start + STAGING_BYTES as u64;
        let this = Self {
            scheduler: Scheduler { index, members, staging: start..guard_state },
            guard_state,
            page: HostPage::new(module.context())?,
            window: Mutex::default(),
            spare: Spare::default(),
            stream: PrivateStream::new()?,
            module,
            nccl,
            handle: AtomicPtr::default(),
            has_tried_joining: false.into(),
            _memory: memory,
        };
        guard::reset(&this).map(|()| this)
    }

    pub fn nccl(&self) -> &Nccl {
        &self.nccl
    }

    pub fn handle(&self) -> Comm {
        self.handle.load(Ordering::Acquire)
    }

    /// Meets the other members and connects to them. Only an abort limits the wait.
    pub fn join(&self, id: Id, health: &Health) -> Result<()> {
        let (members, index) = (self.scheduler.members as c_int, self.scheduler.index as c_int);
        let (nccl, handle, mut config) =
            (&self.nccl.functions, self.handle.as_ptr(), Config::BLOCKING);
        self.module.context().with_relaxed_capture(|| {
            // SAFETY: NCCL reads one configuration, and writes one handle.
            let code =
                unsafe { (nccl.ncclCommInitRankConfig)(handle, members, id, index, &mut config) };
            let joined = self.settle(code);
            exit::register();
            self.has_tried_joining.store(true, Ordering::Release);
            joined.map_err(name_capture)?;
            // Each step ends before the next connects. That allocates, which beside a waiting kernel
            // could hold up a member in the same context.
            let mut run = |step| {
                // An abort ends the step before as if well. A group that is open must still be closed.
                if !matches!(step, Step::Send { .. } | Step::Receive { .. } | Step::GroupEnd) {
                    health.check()?;
                }
                // SAFETY: these steps use only the staging buffer, and end before this returns.
                self.stream.complete(|it| unsafe { self.queue(step, it) })
            };
            self.scheduler.warm_up(&mut run).map_err(name_capture)
        })
    }

    /// # Safety
    /// The module's context must be current, and `join` must have made the handle. Only one thread
    /// may queue at a time, and the step's memory must stay valid until it has run.
    pub unsafe fn queue(&self, step: Step, stream: Stream) -> Result<()> {
        let (nccl, comm, queue) = (&self.nccl.functions, self.handle(), stream.raw());
        // SAFETY: the caller's promise.
        self.settle(unsafe {
            match step {
                Step::Copy { params, pieces } => {
                    return copy(&self.module, &params, pieces, stream);
                }
                Step::Convert { variant, params, pieces } => {
                    return map(&self.module, variant, &params, pieces, stream);
                }
                Step::Zero { address, bytes } => {
                    return fill(Buffer::new(address as *const c_void, bytes), 0, stream);
                }
                Step::AllReduce(Transfer { from, to, bytes }, reduction) => {
                    let (count, dtype, op) = encode(bytes, reduction);
                    (nccl.ncclAllReduce)(from, to, count, dtype, op, comm, queue)
                }
                Step::ReduceScatter(Transfer { from, to, bytes }, reduction) => {
                    let (count, dtype, op) = encode(bytes, reduction);
                    (nccl.ncclReduceScatter)(from, to, count, dtype, op, comm, queue)
                }
                Step::Reduce { transfer: Transfer { from, to, bytes }, reduction, root } => {
                    let (count, dtype, op) = encode(bytes, reduction);
                    (nccl.ncclReduce)(from, to, count, dtype, op, root as c_int, comm, queue)
                }
                Step::AllGather(Transfer { from, to, bytes }) => {
                    (nccl.ncclAllGather)(from, to, bytes, BYTE, comm, queue)
                }
                Step::Broadcast { transfer: Transfer { from, to, bytes }, root } => {
                    (nccl.ncclBroadcast)(from, to, bytes, BYTE, root as c_int, comm, queue)
                }
                Step::GroupStart => (nccl.ncclGroupStart)(),
                Step::Send { from, bytes, peer } => {
                    (nccl.ncclSend)(from, bytes, BYTE, peer as c_int, comm, queue)
                }
                Step::Receive { to, bytes, peer } => {
                    (nccl.ncclRecv)(to, bytes, BYTE, peer as c_int, comm, queue)
                }
                Step::GroupEnd => (nccl.ncclGroupEnd)(),
            }
        })
    }

    /// The outcome of an NCCL call. `NCCL_COMM_BLOCKING=0` makes those return before they end.
    pub fn settle(&self, mut code: c_int) -> Result<()> {
        while code == IN_PROGRESS {
            std::thread::yield_now();
            code = self.state();
        }
        self.nccl.status(code)
    }

    fn state(&self) -> c_int {
        let mut state = SUCCESS;
        // SAFETY: the handle is valid or null, which NCCL refuses. It writes one status.
        match unsafe { (self.nccl.functions.ncclCommGetAsyncError)(self.handle(), &mut state) } {
            SUCCESS => state,
            refusal => refusal,
        }
    }

    /// Fails if NCCL's own threads have. Call it only between `join` and the end.
    pub fn check(&self) -> Result<()> {
        match self.state() {
            IN_PROGRESS => Ok(()),
            state => self.nccl.status(state),
        }
    }

    /// Whether an abort now would leave `join` the memory that it uses.
    pub fn can_abort(&self) -> bool {
        self.has_tried_joining.load(Ordering::Acquire) || !self.handle().is_null()
    }

    /// Ends NCCL's waits, on the GPU and on other threads. The group that this
    /// opens delays the freeing, which would pull the communicator from under those threads.
    ///
    /// # Safety
    /// Call it at most once, and `free` afterwards on the same thread. No step may begin later.
    pub unsafe fn abort(&self) {
        let nccl = &self.nccl.functions;
        // SAFETY: the caller's promise. NCCL ignores a null handle.
        let _ = self.module.context().with_relaxed_capture(|| unsafe {
            (nccl.ncclGroupStart)();
            self.nccl.status((nccl.ncclCommAbort)(self.handle()))
        });
    }

    /// Frees NCCL's side. This can wait for graphs, for the GPU, and for peers.
    ///
    /// # Safety
    /// Nothing may use the communicator any more.
    pub unsafe fn free(&self, was_aborted: bool) {
        let nccl = &self.nccl.functions;
        // SAFETY: the caller's promise.
        let freed = self.module.context().with_relaxed_capture(|| unsafe {
            self.nccl.status(lock(&self.window).close(self, was_aborted, || match was_aborted {
                true => (nccl.ncclGroupEnd)(),
                false => (nccl.ncclCommDestroy)(self.handle()),
            }))
        });
        if let Err(error) = freed {
            log::debug!("a communicator was not freed: {error}");
        }
    }
}

/// Adds a likely cause to an error of NCCL's set-up, which with NVSwitch uses the legacy stream.
fn name_capture(error: Error) -> Error {
    if !Capture::forbids_legacy_stream() {
        return error;
    }
    Error::environment(format!(
        "{error}. A blocking stream is being captured, which can make NCCL's set-up fail; capture \
         one made with cudaStreamNonBlocking, or run once before capturing"
    ))
}

/// The count, `ncclDataType_t` and `ncclRedOp_t` of a reduction.
fn encode(bytes: usize, Reduction { dtype, op }: Reduction) -> (usize, c_int, c_int) {
    let element = match dtype {
        DataType::Int8 => 0,
        DataType::Int32 => 2,
        DataType::Int64 => 4,
        DataType::Fp16 => 6,
        DataType::Fp32 => 7,
        DataType::Bf16 => 9,
        _ => unreachable!("no call reduces {dtype}"),
    };
    let op = match op {
        ReduceOp::Sum => 0,
        ReduceOp::Prod => 1,
        ReduceOp::Max => 2,
        ReduceOp::Min => 3,
        ReduceOp::Avg => 4,
    };
    (bytes / dtype.bytes(1), element, op)
}
