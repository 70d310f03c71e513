// What a norm needs to know of a row. Every warp adds every pass, even after a fault, and then
// takes the result, which each lane gets for the row of its own slot. `meanwhile` starts loads
// that overlap the sum across warps.
#pragma once

#include "line_moments.cuh"

namespace mdtrt {

struct RowStats {
  float mean;
  float inverse_deviation;
};

// For RMSNorm.
template <class T, class Tile>
class MeanSquare {
 public:
  using Entry = float;

  template <class Share, class Meanwhile>
  MDTRT_INLINE void add(const NormParams&, Share share, const Slots& values, const Tile& tile,
                        Meanwhile meanwhile) {
    each_own_line<kLanes, kEntriesAtOnce / kLanes, Tile::kIsPlain>(
        tile, share(LineMoments<T, Tile>::squares(values, tile, meanwhile)), 0.f,
        [&](uint32_t nth, uint32_t, float square) { squares_.add(nth, square); });
  }

  MDTRT_INLINE RowStats take(const NormParams& p) {
    return {0, rsqrtf(fmaf(squares_.total(), p.inverse_hidden, p.epsilon))};
  }

 private:
  // An entry takes one addition, so more lanes would lose more by their shuffles than they save.
  static constexpr uint32_t kLanes = LANES / SLOTS;

  RowSum<kLanes> squares_;
};

// The mean and the variance in one exchange between warps. So that nothing cancels where the mean
// is large, the lines' means are taken about a *pivot*, which is the first line's. Unless the norm
// is centred, all means are 0, and the bits are those of MeanSquare.
template <class T, class Tile>
class MeanAndVariance {
 public:
  using Entry = float2;

  template <class Share, class Meanwhile>
  MDTRT_INLINE void add(const NormParams& p, Share share, const Slots& values, const Tile& tile,
                        Meanwhile meanwhile) {
    const float2* lines = share(Line::central(p, values, tile, meanwhile));
    if (tile.first_line() == 0) pivot_ = lines[0].x;
    const auto add_line = [&](uint32_t nth, uint32_t line, float2 found) {
      const bool is_last = tile.first_line() + line == p.row_lines - 1;
      const float offset = found.x - pivot_;
      const float weighted = (is_last ? p.last_line_elements : Line::kFullCount) * offset;
      sums_.add(nth, weighted);
      squares_.add(nth, fmaf(weighted, offset, found.y));
    };
    each_own_line<kLanes, kEach, false>(tile, lines, float2{pivot_, 0}, add_line);
  }

  MDTRT_INLINE RowStats take(const NormParams& p) {
    const float step = sums_.total() * p.inverse_hidden, square = squares_.total();
    const float variance =
        p.is_centred ? greatest(fmaf(square, p.inverse_hidden, -step * step), 0) + p.epsilon
                     : fmaf(square, p.inverse_hidden, p.epsilon);
    return {pivot_ + step, rsqrtf(variance)};
  }

 private:
  using Line = LineMoments<T, Tile>;
  // An entry takes ten instructions, so the lanes share them as widely as they can.
  static constexpr uint32_t kLanes =
      Tile::kIsPlain || Tile::kLanesEach > kPartialSums ? kPartialSums : Tile::kLanesEach;
  static constexpr uint32_t kEach = (kLanes > 4 ? kEntriesAtOnce : kPartialSums) / kLanes;

  float pivot_ = 0;
  RowSum<kLanes> sums_, squares_;
};

}  // namespace mdtrt
