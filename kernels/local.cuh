// Kernels that talk to no other member. Each goes through as many pieces as the grid is high.
#pragma once

#include "tensor.cuh"

namespace mdtrt {

// Calls `body(at)` for every `step` bytes of a piece.
template <class Body>
MDTRT_INLINE void each_step(uint64_t bytes, uint32_t step, Body body) {
  const uint64_t stride = uint64_t{gridDim.x} * blockDim.x * step;
  wait_for_previous_kernel();
  for (uint64_t at = (uint64_t{blockIdx.x} * blockDim.x + threadIdx.x) * step; at < bytes;
       at += stride) {
    body(at);
  }
}

MDTRT_INLINE void run_copy(const CopyParams& p) {
  each_step(p.bytes, VECTOR_BYTES, [&](uint64_t at) {
    const Vector value = load_bytes(cursor_at(p.input, blockIdx.y, at), p.bytes - at);
    store_bytes(cursor_at(p.output, blockIdx.y, at), p.bytes - at, value);
  });
}

MDTRT_INLINE void run_add(const MapParams& p) {
  each_step(p.regions.bytes, VECTOR_BYTES, [&](uint64_t at) {
    const int64_t left = p.regions.bytes - at;
    const Cursor to = cursor_at(p.regions.output, blockIdx.y, at);
    const Vector a = load_bytes(to, left);
    const Vector b = load_bytes(cursor_at(p.regions.input, blockIdx.y, at), left);
    store_bytes(to, left,
                p.element == Element::Fp32   ? Fp32::add(a, b)
                : p.element == Element::Fp16 ? Fp16::add(a, b)
                                             : Bf16::add(a, b));
  });
}

// NCCL's min and max of floats drop NaNs and take the two zeros for equal, so it gets *keys*:
// 32-bit integers that are ordered as the floats are, with every NaN at the end that wins.
struct Keys {
  MDTRT_INLINE explicit Keys(const MapParams& p)
      : float_bytes(p.element == Element::Fp32 ? 4 : 2),
        unused_bits(32 - 8 * float_bytes),
        infinity(p.element == Element::Fp16 ? 0x7c000000 : 0x7f800000),
        of_nan(p.combine == Combine::Max ? kMagnitude : ~kMagnitude) {}

  // Between a sign with a magnitude and two's complement, either way.
  static MDTRT_INLINE uint32_t flip(uint32_t bits) { return bits >> 31 ? bits ^ kMagnitude : bits; }

  MDTRT_INLINE uint32_t& at(const Region& keys, uint64_t byte) const {
    return global<uint32_t>(cursor_at(keys, blockIdx.y, byte * (4 / float_bytes)).address);
  }

  static constexpr uint32_t kMagnitude = 0x7fffffff;
  const uint32_t float_bytes, unused_bits, infinity, of_nan;
};

MDTRT_INLINE void run_to_keys(const MapParams& p) {
  const Keys keys(p);
  each_step(p.regions.bytes, keys.float_bytes, [&](uint64_t at) {
    const Cursor from = cursor_at(p.regions.input, blockIdx.y, at);
    const uint32_t bits = load_bytes(from, keys.float_bytes).x << keys.unused_bits;
    const bool is_nan = (bits & Keys::kMagnitude) > keys.infinity;
    keys.at(p.regions.output, at) = is_nan ? keys.of_nan : Keys::flip(bits);
  });
}

MDTRT_INLINE void run_from_keys(const MapParams& p) {
  const Keys keys(p);
  each_step(p.regions.bytes, keys.float_bytes, [&](uint64_t at) {
    const uint32_t bits = Keys::flip(keys.at(p.regions.input, at)) >> keys.unused_bits;
    store_bytes(cursor_at(p.regions.output, blockIdx.y, at), keys.float_bytes, splat(bits));
  });
}

}  // namespace mdtrt
