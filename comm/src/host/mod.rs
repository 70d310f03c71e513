//! The transport for tensors in CPU memory. It sends them over the mesh's own sockets.

mod epilogue;
mod gemm;
mod numbers;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, TryLockError, Weak};
use std::time::Duration;

use crate::failure::Fault;
use crate::health::Health;
use crate::rendezvous::{Frame, Mesh, Message};
use crate::transport::{StaleGraphs, Transport};
use crate::{Buffer, Call, CallDesc, Operand, Result, Settings, Stream, lock};

/// The most bytes of a piece that one exchange carries.
const STEP_BYTES: usize = 64 << 10;

pub(crate) struct HostTransport {
    /// Locked for the length of a call.
    mesh: Mutex<Mesh>,
    health: Arc<Health>,
    rank: u32,
    timeout: Duration,
    calls: AtomicU64,
}

impl HostTransport {
    pub fn new(mesh: Mesh, health: Arc<Health>, settings: &Settings) -> Self {
        let (rank, members) = (mesh.rank(), mesh.members());
        let sockets = if mesh.is_local() { "Unix sockets" } else { "TCP" };
        log::info!(
            "rank {rank}: group {members:?} uses the host transport over {sockets}, because its \
             tensors are in CPU memory"
        );
        Self { mesh: Mutex::new(mesh), health, rank, timeout: settings.timeout, calls: 0.into() }
    }

    /// Even an empty call makes one exchange, so that all members compare headers.
    fn exchange(&self, mesh: &mut Mesh, call: &Call) -> std::result::Result<(), Fault> {
        let (CallDesc { collective, .. }, group) = (call.desc, &call.group);
        let members = || group.ranks().iter().copied().zip(group.member_indices()).enumerate();
        let (message, total) = (Message::Data(call.header()), call.piece_bytes());
        // SAFETY: the buffers are host memory, and no output of a call overlaps another tensor.
        let (input, output) =
            unsafe { (bytes(call.buffer(Operand::X)), bytes_mut(call.buffer(call.result()))) };
        if !collective.receives(self.rank) {
            output.fill(0);
        }
        let (mut outgoing, mut own) = (Vec::new(), Vec::new());
        for start in (0..total.max(1)).step_by(STEP_BYTES) {
            let step = start..total.min(start + STEP_BYTES);
            for (position, (rank, index)) in members() {
                let data = if rank == self.rank { &mut own } else { &mut outgoing };
                data.clear();
                if collective.sends(self.rank) && collective.receives(rank) {
                    runs(call, call.full_runs()[0], position, &step)
                        .for_each(|run| data.extend(&input[run]));
                }
                mesh.send(index, &message, data);
            }
            let frames = mesh.collect(&message, self.timeout, || self.health.check().is_err())?;
            if !collective.receives(self.rank) {
                continue;
            }
            let mut parts = Vec::new();
            for (_, (other, index)) in members().filter(|(_, (rank, _))| collective.sends(*rank)) {
                let part = frames[index].as_ref().map_or(&own[..], Frame::payload);
                if part.len() != step.len() {
                    return Err(Fault::Mismatch { other, theirs: None });
                }
                parts.push(part);
            }
            combine(call, &parts, step, output);
        }
        epilogue::run(call, output);
        fill(call.buffer(Operand::Token), 0);
        Ok(())
    }

    /// Tells the peers if the channel has ended. A running call notices that and lets go soon.
    fn announce_end(&self) {
        if let Some(how) = self.health.departure() {
            lock(&self.mesh).leave(how);
        }
    }
}

impl Transport for HostTransport {
    fn name(&self) -> &'static str {
        "host"
    }

    fn run(&self, call: &Call, _stream: Stream) -> Result<()> {
        let x = call.desc.fusion.has_gemm.then(|| gemm::multiply(call));
        // SAFETY: the bytes are host memory, and outlive the call.
        let x = x.as_ref().map(|x| unsafe { Buffer::new(x.as_ptr().cast(), x.len()) });
        let call = &x.map_or(*call, |x| call.with_x(x));
        let number = self.calls.fetch_add(1, Ordering::Relaxed) + 1;
        let fail =
            |fault: Fault| self.health.fail(fault.describe(self.rank, number, &call.header()));
        let outcome = match self.mesh.try_lock() {
            Ok(mut mesh) => self.exchange(&mut mesh, call).map_err(fail),
            // After a panic the earlier call is unfinished for good.
            Err(TryLockError::WouldBlock | TryLockError::Poisoned(_)) => Err(fail(Fault::InUse)),
        };
        self.announce_end();
        outcome
    }

    fn halt(&self) {
        self.announce_end();
    }

    fn revoke(&self) -> Option<Weak<dyn StaleGraphs>> {
        self.announce_end();
        None
    }
}

/// Stores what the senders, in group order, sent for the bytes `step` of a piece.
fn combine(call: &Call, parts: &[&[u8]], step: Range<usize>, output: &mut [u8]) {
    let CallDesc { collective, dtype, .. } = call.desc;
    if let Some(op) = collective.reduce_op() {
        numbers::reduce(op, dtype, parts, &mut output[step]);
    } else {
        for (position, mut part) in parts.iter().copied().enumerate() {
            for run in runs(call, call.full_runs()[1], position, &step) {
                let (head, rest) = part.split_at(run.len());
                output[run].copy_from_slice(head);
                part = rest;
            }
        }
    }
}

/// Where the bytes `step` of a piece lie: at `position` in a full tensor with this run, or else in a
/// lone piece.
fn runs(
    call: &Call,
    full_run: Option<usize>,
    position: usize,
    step: &Range<usize>,
) -> impl Iterator<Item = Range<usize>> + use<> {
    let (width, pieces, position) = match full_run {
        Some(run) => (run, call.group.size(), position),
        None => (call.piece_bytes(), 1, 0),
    };
    let Range { start: mut next, end } = *step;
    std::iter::from_fn(move || {
        (next < end).then(|| {
            let (row, column) = (next / width, next % width);
            let length = (width - column).min(end - next);
            let start = (row * pieces + position) * width + column;
            next += length;
            start..start + length
        })
    })
}

/// Fills an output of a world of host memory.
pub(crate) fn fill(buffer: Buffer, byte: u8) {
    // SAFETY: by `Buffer::new`, an output is writable and no one else uses it.
    unsafe { bytes_mut(buffer) }.fill(byte);
}

/// # Safety
/// `buffer` must be host memory that is not written while the result lives.
unsafe fn bytes<'a>(buffer: Buffer<'a>) -> &'a [u8] {
    if buffer.is_empty() {
        return &[];
    }
    // SAFETY: by `Buffer::new` the bytes are valid; the caller promises the rest.
    unsafe { std::slice::from_raw_parts(buffer.address(), buffer.len()) }
}

/// # Safety
/// `buffer` must be an output in host memory that nothing else uses while the result lives.
unsafe fn bytes_mut<'a>(buffer: Buffer<'a>) -> &'a mut [u8] {
    if buffer.is_empty() {
        return &mut [];
    }
    // SAFETY: by `Buffer::new` the bytes are valid and writable; the caller promises the rest.
    unsafe { std::slice::from_raw_parts_mut(buffer.address(), buffer.len()) }
}
