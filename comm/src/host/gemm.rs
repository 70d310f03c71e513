//! The GEMM, on the CPU.

use super::bytes;
use super::numbers::{load, store};
use crate::{Call, Operand};

/// The bytes of `call`'s x.
pub(super) fn multiply(call: &Call) -> Vec<u8> {
    // SAFETY: the buffers are inputs in host memory.
    let read = |operand| load(call.desc.dtype_of(operand), unsafe { bytes(call.buffer(operand)) });
    let (m, k, h) = (call.outer, call.desc.local.k as usize, call.inner);
    let (a, w, mut x) = (read(Operand::A), read(Operand::W), vec![0.0; m * h]);
    let scale = [Operand::AScale, Operand::WScale].into_iter().flat_map(read).product();
    let (a, w, out) = (a.as_ptr(), w.as_ptr(), x.as_mut_ptr());
    let (k_stride, h_stride) = (k as isize, h as isize);
    // SAFETY: a call's tensors have their lengths, and the strides are those of dense rows.
    unsafe {
        matrixmultiply::sgemm(
            m, k, h, scale, a, k_stride, 1, w, 1, k_stride, 0.0, out, h_stride, 1,
        );
    }
    let mut rounded = vec![0; call.piece_bytes()];
    store(call.desc.dtype, &x, &mut rounded);
    rounded
}
