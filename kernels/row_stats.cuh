// What a norm needs to know of a row. Every warp adds every pass, even after a fault, and then
// takes the result, which all lanes get. `meanwhile` starts loads that overlap the sum across
// warps.
#pragma once

#include "row_sum.cuh"

namespace mdtrt {

struct RowStats {
  float mean;
  float inverse_deviation;
};

// For RMSNorm.
template <class T, uint32_t kLines>
class MeanSquare {
 public:
  template <class Tile, class Meanwhile>
  MDTRT_INLINE void add(const NormParams&, const Slots& values, const Tile& tile, const Pass& pass,
                        Meanwhile meanwhile) {
    float terms[kLines] = {};
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      if (i >= tile.lines()) break;
#pragma unroll
      for (float value : T::widen(values[i]).at) terms[i] = fmaf(value, value, terms[i]);
    }
    meanwhile();
    const float* totals = share_lines<kLines>(scratch_, sum_lines(terms), pass);
    each_own_line(pass, [&](uint32_t line) { total_ += totals[line]; });
  }

  MDTRT_INLINE RowStats take(const NormParams& p) {
    const float total = butterfly<LANES>(total_);
    total_ = 0;
    return {0, rsqrtf(fmaf(total, p.inverse_hidden, p.epsilon))};
  }

 private:
  ReduceScratch<float> scratch_;
  float total_ = 0;
};

// The mean and the variance in one exchange between warps. Squares about zero would cancel where
// the mean is large, so they are taken about a *pivot*, a mean of some of the values: for a line
// that of its first vector, and for the row that of its first line. Unless the norm is centred,
// pivots and means are 0, and the bits are those of MeanSquare.
template <class T, uint32_t kLines>
class MeanAndVariance {
 public:
  template <class Tile, class Meanwhile>
  MDTRT_INLINE void add(const NormParams& p, const Slots& values, const Tile& tile,
                        const Pass& pass, Meanwhile meanwhile) {
    const uint32_t own_line = lane_id() / (LANES / kLines);
    float sums[kLines] = {}, squares[kLines] = {}, own_pivot = 0;
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      if (i >= tile.lines()) break;
      const auto row = T::widen(values[i]);
      // Absent values are 0, and an aligned lane has all of its values or none.
      const int32_t count = Tile::kAligned ? (tile.left(i) > 0) * T::kCount
                                           : max(0, min(tile.left(i) / kElementBytes, T::kCount));
      float sum = row.at[0];
#pragma unroll
      for (int j = 1; j < T::kCount; ++j) sum += row.at[j];
      const bool is_whole = Tile::kAligned || tile.left(i) >= int32_t{VECTOR_BYTES};
      const float mean = is_whole ? sum * (1.0f / T::kCount) : row.at[0];
      const float pivot = __shfl_sync(kAllLanes, p.is_centred ? mean : 0, 0);
      if (i == own_line) own_pivot = pivot;
      about<Tile::kAligned>(pivot, row, count, sum, squares[i]);
      sums[i] = sum;
    }
    meanwhile();
    const float count = elements_in<Tile>(p, pass.start + pass.tile_start + own_line);
    const float sum = sum_lines(sums), square = sum_lines(squares);
    const float share = p.is_centred && count > 0 ? sum / count : 0;
    const float offset = kElementBytes == 2 ? fmaf(-own_pivot, count, sum) : sum;
    // The line's mean, and its squares about that.
    const float2 moments{
        kElementBytes == 2 ? share : own_pivot + share,
        p.is_centred && count > 0 ? fmaf(-offset, offset / count, square) : square};

    const float2* lines = share_lines<kLines>(scratch_, moments, pass);
    if (pass.start == 0) pivot_ = lines[0].x;
    each_own_line(pass, [&](uint32_t line) {
      const float offset = lines[line].x - pivot_;
      const float weighted = elements_in<Tile>(p, pass.start + line) * offset;
      sum_ += weighted;
      square_ += fmaf(weighted, offset, lines[line].y);
    });
  }

  MDTRT_INLINE RowStats take(const NormParams& p) {
    const float step = butterfly<LANES>(sum_) * p.inverse_hidden;
    const float square = butterfly<LANES>(square_);
    sum_ = square_ = 0;
    const float variance =
        p.is_centred ? greatest(fmaf(square, p.inverse_hidden, -step * step), 0) + p.epsilon
                     : fmaf(square, p.inverse_hidden, p.epsilon);
    return {pivot_ + step, rsqrtf(variance)};
  }

 private:
  static constexpr int32_t kElementBytes = VECTOR_BYTES / T::kCount;

  // Gives a lane's `square`s about `pivot`, and for fp32 moves its `sum` there too. Moving a sum
  // afterwards cancels only where the values are close, and then one of 16-bit values is exact.
  template <bool kIsAligned>
  static MDTRT_INLINE void about(float pivot, const typename T::Values& row, int32_t count,
                                 float& sum, float& square) {
    if (count == 0) pivot = 0;
    if (kElementBytes == 4) sum = 0;
#pragma unroll
    for (int j = 0; j < T::kCount; ++j) {
      const float offset = kIsAligned || j < count ? row.at[j] - pivot : 0;
      if (kElementBytes == 4) sum += offset;
      square = fmaf(offset, offset, square);
    }
  }

  template <class Tile>
  static MDTRT_INLINE float elements_in(const NormParams& p, uint32_t line) {
    if (Tile::kIsWhole) return LINE_BYTES / kElementBytes;
    const uint32_t last = (static_cast<uint32_t>(p.row_bytes) - 1) % LINE_BYTES + 1;
    return (line + 1 < p.row_lines ? LINE_BYTES : line < p.row_lines ? last : 0) / kElementBytes;
  }

  ReduceScratch<float2> scratch_;
  float pivot_ = 0, sum_ = 0, square_ = 0;
};

}  // namespace mdtrt
