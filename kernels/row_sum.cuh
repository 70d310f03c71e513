// Adds up a row across the warps of the blocks along x, which are one block or one cluster.
//
// The tree depends on the row's length alone, so the bits do not depend on who holds which line: a
// butterfly over each line's lanes, then lane l adds lines l, l + 32, ... in order, then a
// butterfly.
#pragma once

#include "cluster.cuh"

namespace mdtrt {

// A warp holds at most kLines lines, a power of two.
template <uint32_t kLines>
class RowSum {
 public:
  // One pass, by every warp, even after a fault. The pass covers `pass_lines` lines from the row's
  // `pass_start`. This warp has `tile_lines` of them from the pass's `tile_start`, and `terms`
  // holds this lane's part of each.
  MDTRT_INLINE void add(float (&terms)[kLines], uint32_t tile_start, uint32_t tile_lines,
                        uint32_t pass_start, uint32_t pass_lines) {
    const float line_total = sum_lines(terms);
    const uint32_t line = lane_id() / kLanesPerLine;
    const float* totals =
        scratch_.share<kLanesPerLine>(line_total, tile_start + line, line < tile_lines, pass_lines);
    const uint32_t first = (lane_id() - pass_start) % LANES;
#pragma unroll
    for (uint32_t i = 0; i < PASS_LINES; i += LANES) {
      if (first + i < pass_lines) total_ += totals[first + i];
    }
  }

  // The sum of the passes since the last call, in every lane.
  MDTRT_INLINE float take() {
    const float total = butterfly<LANES>(total_);
    total_ = 0;
    return total;
  }

 private:
  static constexpr uint32_t kLanesPerLine = LANES / kLines;

  template <uint32_t kWidth>
  static MDTRT_INLINE float butterfly(float sum) {
#pragma unroll
    for (uint32_t far = kWidth / 2; far > 0; far /= 2) sum += __shfl_xor_sync(kAllLanes, sum, far);
    return sum;
  }

  // All lines' butterflies at once: at each of the first levels a lane keeps half of its lines.
  // Returns the sum of line lane / kLanesPerLine.
  template <uint32_t kKept = kLines / 2>
  static MDTRT_INLINE float sum_lines(float (&terms)[kLines]) {
    if constexpr (kKept == 0) {
      return butterfly<kLanesPerLine>(terms[0]);
    } else {
      constexpr uint32_t kFar = kKept * kLanesPerLine;
      const bool upper = lane_id() & kFar;
#pragma unroll
      for (uint32_t i = 0; i < kKept; ++i) {
        const float mine = upper ? terms[i + kKept] : terms[i];
        const float theirs = upper ? terms[i] : terms[i + kKept];
        terms[i] = mine + __shfl_xor_sync(kAllLanes, theirs, kFar);
      }
      return sum_lines<kKept / 2>(terms);
    }
  }

  ReduceScratch scratch_;
  float total_ = 0;
};

}  // namespace mdtrt
