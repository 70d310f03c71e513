//! A phase is one bit, so the number of calls is the only counter that can be near its end.

use std::mem::offset_of;
use std::sync::atomic::Ordering;

use mdtrt_kernels::{Counters, FAULT_MISMATCH, Status};

use super::{FABRICS, each_process, join, new_buffers, queue, settings};
use crate::gpu::cuda::{Mapping, PrivateStream};
use crate::gpu::peer::PeerBuffers;
use crate::gpu::peer::mappings::{COUNTERS_AT, WORD};
use crate::*;

const CALLS: u32 = 8;

/// Sums `count` copies of `value`.
fn sum(buffers: &PeerBuffers, count: usize, value: u32) -> Vec<u32> {
    let (bytes, stream) = (count * WORD, PrivateStream::new().unwrap());
    let device = buffers.module.context().device().unwrap();
    let memory = Mapping::private(device, 2 * bytes).unwrap();
    stream.set(&memory, 0, 2 * count, value).unwrap();
    // SAFETY: the ranges are mapped until the call has ended.
    let [input, output] =
        [0, bytes].map(|at| unsafe { Buffer::new(memory.range(at, bytes) as *const _, bytes) });
    let layout = CallLayout::plain(
        Collective::SUM,
        DataType::Int32,
        &[count],
        &Group::new(vec![0, 1]).unwrap(),
    );
    let call = layout.call(&[input, output]);
    // SAFETY: the tensors are apart and large enough, and the buffers outlive the kernel.
    stream.complete(|stream| unsafe { queue(buffers, &call, stream) }).unwrap();
    let mut words = vec![0; count];
    stream.read(&memory, bytes, &mut words).unwrap();
    words
}

#[test]
#[ignore = "needs a GPU"]
fn sums_and_call_numbers_are_right_across_wrap_around() {
    each_process(2, |rank, rendezvous| {
        let mut mesh = join(rank, 2, rendezvous);
        let settings = Settings { oneshot_bytes: Some(4096), ..settings() };
        let ends = [u32::MAX.into(), u64::MAX];
        for (fabric, end) in FABRICS.into_iter().flat_map(|it| ends.map(|end| (it, end))) {
            let (buffers, stream) =
                (new_buffers(&mut mesh, fabric, &settings), PrivateStream::new().unwrap());
            let (start, at) =
                (end - u64::from(CALLS / 2), COUNTERS_AT + offset_of!(Counters, calls));
            let own = &buffers.mappings.own;
            stream.set(own, at, 1, start as u32).unwrap();
            stream.set(own, at + WORD, 1, (start >> 32) as u32).unwrap();
            for call in 1..=CALLS {
                let count = [100, 100_000, 3000][call as usize % 3];
                let sums = sum(&buffers, count, call << (8 * rank));
                assert!(sums.iter().all(|&sum| sum == call * 0x101), "call {call} after {start}");
            }

            sum(&buffers, 1 + rank as usize, 0);
            let status = buffers.status.words();
            let word = |at: usize| status.0[at / WORD].load(Ordering::Acquire);
            assert_eq!(word(offset_of!(Status, fault)), FAULT_MISMATCH);
            let [low, high] = [0, WORD].map(|at| u64::from(word(offset_of!(Status, call) + at)));
            assert_eq!(high << 32 | low, start.wrapping_add(u64::from(CALLS) + 1));
            mesh.all_gather(&()).unwrap();
        }
    });
}
