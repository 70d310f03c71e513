// A line's squares, and for LayerNorm its mean. Each lane gets those of its own slot. `meanwhile`
// starts loads that overlap the sum across lanes.
#pragma once

#include "quantize.cuh"
#include "row_sum.cuh"

namespace mdtrt {

template <class T, class Tile>
class LineMoments {
 public:
  static constexpr int32_t kElementBytes = VECTOR_BYTES / T::kCount;
  static constexpr float kFullCount = LINE_BYTES / kElementBytes;

  // The squares about zero.
  template <class Meanwhile>
  static MDTRT_INLINE float squares(const Slots& values, const Tile& tile, Meanwhile meanwhile) {
    float terms[kLines] = {};
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      if (i >= tile.slots()) break;
      const float square = square_sum(T::widen(values[i]));
      terms[i] = tile.left(i) > 0 ? square : 0;
    }
    meanwhile();
    return sum_lines(terms);
  }

  // The mean, and the squares about it. Unless the norm is centred, 0 and the bits of `squares`.
  template <class Meanwhile>
  static MDTRT_INLINE float2 central(const NormParams& p, const Slots& values, const Tile& tile,
                                     Meanwhile meanwhile) {
    if constexpr (std::is_same_v<T, Bf16>) {
      return from_zero(p, values, tile, meanwhile);
    } else {
      return from_pivot(p, values, tile, meanwhile);
    }
  }

 private:
  static constexpr uint32_t kLines = LANES / Tile::kLanesEach;
  using Values = typename T::Values;

  // The elements in the own slot's line.
  struct Count {
    MDTRT_INLINE Count(const NormParams& p, const Tile& tile)
        : value(tile.is_own_line_full() ? kFullCount : p.last_line_elements),
          inverse(tile.is_own_line_full() ? 1 / kFullCount : p.inverse_last_line) {}

    // It is exact for equal values.
    MDTRT_INLINE float mean(float sum) const { return Divisor(value, inverse).divide(sum); }

    float value, inverse;
  };

  // Squares about zero would cancel where the mean is large, so they are taken about a *pivot*, the
  // mean of the line's first vector.
  template <class Meanwhile>
  static MDTRT_INLINE float2 from_pivot(const NormParams& p, const Slots& values, const Tile& tile,
                                        Meanwhile meanwhile) {
    float sums[kLines] = {}, squares[kLines] = {}, own_pivot = 0;
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      if (i >= tile.slots()) break;
      Values row = T::widen(values[i]);
      // An aligned lane has all of its values or none. A lane that has some has 0 for the others.
      const int32_t count = Tile::kAligned ? T::kCount : tile.left(i) / kElementBytes;
      float sum = pairwise_sum<T::kCount>(row.at);
      const float mean = count >= T::kCount ? sum * (1.0f / T::kCount) : row.at[0];
      const float pivot = __shfl_sync(kAllLanes, p.is_centred ? mean : 0, 0);
      own_pivot = i == tile.lane() / Tile::kLanesEach ? pivot : own_pivot;
#pragma unroll
      for (int j = 0; j < T::kCount; ++j) row.at[j] = j < count ? row.at[j] - pivot : 0;
      // Moving a sum afterwards cancels only where the values are close, and then one of 16-bit
      // values is exact.
      if (kElementBytes == 4) sum = pairwise_sum<T::kCount>(row.at);
      const float square = square_sum(row);
      const bool exists = tile.left(i) > 0;
      sums[i] = exists ? sum : 0, squares[i] = exists ? square : 0;
    }
    meanwhile();
    const Count count(p, tile);
    const float sum = sum_lines(sums), square = sum_lines(squares);
    if (!p.is_centred) return {0, square};
    const float offset = kElementBytes == 2 ? fmaf(-own_pivot, count.value, sum) : sum;
    return {kElementBytes == 2 ? count.mean(sum) : own_pivot + count.mean(sum),
            fmaf(-offset, offset * count.inverse, square)};
  }

  // bf16 needs no pivot. Its squares have 16 bits, so where they would cancel, which is within a
  // factor of two, fp32 adds those of a quarter of a line exactly.
  template <class Meanwhile>
  static MDTRT_INLINE float2 from_zero(const NormParams& p, const Slots& values, const Tile& tile,
                                       Meanwhile meanwhile) {
    float sums[kLines] = {}, squares[kLines] = {};
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      if (i >= tile.slots()) break;
      const Values row = T::widen(values[i]);
      const float sum = pairwise_sum<T::kCount>(row.at), square = square_sum(row);
      const bool exists = tile.left(i) > 0;
      sums[i] = exists ? sum : 0, squares[i] = exists ? square : 0;
    }
    meanwhile();
    const Count count(p, tile);
    const float own_sum = sum_lines<4>(sums);
    const Floats<4> part_sums = quarters(p.is_centred ? own_sum : 0);
    Floats<4> part_squares = quarters(sum_lines<4>(squares));
    const float sum = pairwise_sum<4>(part_sums.at), mean = count.mean(sum);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      part_squares.at[i] = fmaf(-mean, part_sums.at[i], part_squares.at[i]);
    return {mean, fmaf(-mean, fmaf(-mean, count.value, sum), pairwise_sum<4>(part_squares.at))};
  }

  // The values of four neighbouring lanes, in the order in which a butterfly would add them.
  static MDTRT_INLINE Floats<4> quarters(float own) {
    const auto other = [&](int far) { return __shfl_xor_sync(kAllLanes, own, far); };
    return {own, other(2), other(1), other(3)};
  }

  template <int kCount>
  static MDTRT_INLINE float pairwise_sum(const float* values) {
    if constexpr (kCount == 1) {
      return *values;
    } else {
      return pairwise_sum<kCount / 2>(values) + pairwise_sum<kCount / 2>(values + kCount / 2);
    }
  }

  static MDTRT_INLINE float square_sum(const Values& row) {
    float halves[2] = {};
#pragma unroll
    for (int j = 0; j < T::kCount; ++j) halves[j % 2] = fmaf(row.at[j], row.at[j], halves[j % 2]);
    return halves[0] + halves[1];
  }
};

}  // namespace mdtrt
