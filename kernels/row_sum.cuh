// Adds up a row across the warps of the blocks along x, which are one block or one cluster.
//
// The tree depends on the row's length alone, so the bits do not depend on who holds which line: a
// butterfly over each line's lanes, then lane l adds lines l, l + 32, ... in order, then a
// butterfly.
#pragma once

#include "cluster.cuh"

namespace mdtrt {

// Where a warp's lines lie in one pass over a row, in lines.
struct Pass {
  // Where the pass starts in the row, and what all the row's warps cover in it.
  uint32_t start, lines;
  // The same for this warp's tile, from the start of the pass.
  uint32_t tile_start, tile_lines;
};

template <uint32_t kWidth>
MDTRT_INLINE float butterfly(float sum) {
#pragma unroll
  for (uint32_t far = kWidth / 2; far > 0; far /= 2) sum += __shfl_xor_sync(kAllLanes, sum, far);
  return sum;
}

// All lines' butterflies at once: at each of the first levels a lane keeps half of its lines. There
// are kLines, a power of two, and each LANES / kLines lanes get the sum of one, in order.
template <uint32_t kLines, uint32_t kKept = kLines / 2>
MDTRT_INLINE float sum_lines(float (&terms)[kLines]) {
  if constexpr (kKept == 0) {
    return butterfly<LANES / kLines>(terms[0]);
  } else {
    constexpr uint32_t kFar = kKept * LANES / kLines;
    const bool upper = lane_id() & kFar;
#pragma unroll
    for (uint32_t i = 0; i < kKept; ++i) {
      const float mine = upper ? terms[i + kKept] : terms[i];
      const float theirs = upper ? terms[i] : terms[i + kKept];
      terms[i] = mine + __shfl_xor_sync(kAllLanes, theirs, kFar);
    }
    return sum_lines<kLines, kKept / 2>(terms);
  }
}

// Posts what `sum_lines` gave, and returns the values of all the pass's lines.
template <uint32_t kLines, class Value>
MDTRT_INLINE const Value* share_lines(ReduceScratch<Value>& scratch, Value value,
                                      const Pass& pass) {
  const uint32_t line = lane_id() / (LANES / kLines);
  return scratch.template share<LANES / kLines>(value, pass.tile_start + line,
                                                line < pass.tile_lines, pass.lines);
}

// Calls `body` with each line of the pass that this lane adds up.
template <class Body>
MDTRT_INLINE void each_own_line(const Pass& pass, Body body) {
  const uint32_t first = (lane_id() - pass.start) % LANES;
#pragma unroll
  for (uint32_t i = 0; i < PASS_LINES; i += LANES) {
    if (first + i < pass.lines) body(first + i);
  }
}

}  // namespace mdtrt
