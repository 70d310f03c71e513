// Adds up a row across the warps of the blocks along x.
//
// The tree depends on the row's length alone, so the bits do not depend on who holds which line: a
// butterfly over each line's lanes, then sixteen partial sums, of which the i-th adds lines i,
// i + 16, ... in order, then a butterfly over those. Any power of two of lanes may share them.
#pragma once

#include "cluster.cuh"

namespace mdtrt {

constexpr uint32_t kPartialSums = 16;

// Over kWidth lanes. It stops while kParts neighbouring lanes still hold a part each.
template <uint32_t kWidth, uint32_t kParts = 1>
MDTRT_INLINE float butterfly(float sum) {
#pragma unroll
  for (uint32_t far = kWidth / 2; far >= kParts; far /= 2)
    sum += __shfl_xor_sync(kAllLanes, sum, far);
  return sum;
}

// All lines' butterflies at once: at each of the first levels a lane keeps half of its lines. There
// are kLines, a power of two, and each LANES / kLines lanes get the sum of one, in order.
template <uint32_t kParts = 1, uint32_t kLines, uint32_t kKept = kLines / 2>
MDTRT_INLINE float sum_lines(float (&terms)[kLines]) {
  if constexpr (kKept == 0) {
    return butterfly<LANES / kLines, kParts>(terms[0]);
  } else {
    constexpr uint32_t kFar = kKept * LANES / kLines;
    const bool upper = lane_id() & kFar;
#pragma unroll
    for (uint32_t i = 0; i < kKept; ++i) {
      const float mine = upper ? terms[i + kKept] : terms[i];
      const float theirs = upper ? terms[i] : terms[i + kKept];
      terms[i] = mine + __shfl_xor_sync(kAllLanes, theirs, kFar);
    }
    return sum_lines<kParts, kLines, kKept / 2>(terms);
  }
}

// One lane's part of a sum over a row's lines, which kLanes lanes make together.
template <uint32_t kLanes>
class RowSum {
 public:
  // `nth` is as `each_own_line` gives it.
  MDTRT_INLINE void add(uint32_t nth, float term) { parts_[nth % kParts] += term; }

  MDTRT_INLINE float total() {
#pragma unroll
    for (uint32_t far = kParts / 2; far > 0; far /= 2) {
#pragma unroll
      for (uint32_t i = 0; i < far; ++i) parts_[i] += parts_[i + far];
    }
    return butterfly<kLanes>(parts_[0]);
  }

 private:
  static constexpr uint32_t kParts = kPartialSums / kLanes;
  float parts_[kParts] = {};
};

// Calls `body` for each line of a row's part in the pass that this one of kLanes lanes adds up,
// kEach at a time. It gets the line's place among those, the line and its entry. It is also called
// for some lines outside, with `neutral`, which is faster than a branch. *Padded* entries are that
// already.
template <uint32_t kLanes, uint32_t kEach, bool kIsPadded, class Tile, class Entry, class Body>
MDTRT_INLINE void each_own_line(const Tile& tile, const Entry* entries, Entry neutral, Body body) {
  static_assert(kLanes * kEach % kPartialSums == 0 && kLanes * kEach <= kEntriesAtOnce);
  const int32_t own = tile.lane() % kLanes, lines = tile.lines_of_row();
  int32_t start = -int32_t(tile.first_line() % kPartialSums);
#pragma unroll 1
  do {
    Entry found[kEach];
#pragma unroll
    for (uint32_t i = 0; i < kEach; ++i) {
      const int32_t line = start + own + i * kLanes;
      found[i] = neutral;
      if (kIsPadded || uint32_t(line) < uint32_t(lines)) found[i] = entries[line];
    }
#pragma unroll
    for (uint32_t i = 0; i < kEach; ++i) body(i, start + own + i * kLanes, found[i]);
  } while (__builtin_expect((start += kLanes * kEach) < lines, 0));
}

}  // namespace mdtrt
