// The fused all-reduce, bias, gate, residual, RMSNorm or LayerNorm, and quantisation.
//
// The blocks along x, which form a cluster, take a row at a time, and each warp a tile of that row.
// A row that fits in their registers is read once. A wider one takes several passes, and is read
// back from the new residual for the norm.
#pragma once

#include "link.cuh"
#include "quantize.cuh"
#include "reduce.cuh"
#include "row_stats.cuh"
#include "tensor.cuh"

namespace mdtrt {

// Most calls are a plain RMSNorm, so only a *modulated* kernel has the instructions for the rest.
template <class T, class Algorithm, Alignment kAlignment, bool kIsModulated>
class FusedNorm {
 public:
  MDTRT_INLINE explicit FusedNorm(const NormParams& p)
      : p_(p),
        link_(p.route),
        tile_lines_(GroupShape::kIsFixed ? kLines : p.tile_lines),
        tile_start_((blockIdx.x * block_warps() + warp_in_block()) * tile_lines_),
        pass_lines_(gridDim.x * block_warps() * tile_lines_) {}

  MDTRT_INLINE void run() {
    const uint32_t stride = gridDim.y;
    const bool one_pass = GroupShape::kIsFixed || pass_lines_ >= p_.row_lines;
    tile_of(0).prefetch_lines(p_.weight.address);
    if (kIsModulated && p_.shift.address) tile_of(0).prefetch_lines(p_.shift.address);
    wait_for_previous_kernel();
    link_.open();
    if (p_.quant != QuantKind::None) scale_ = load_scale();

    for (uint64_t row = blockIdx.y; row < p_.rows; row += stride) {
      const uint64_t row_at = row * p_.row_bytes;
      const uint64_t next_at = row + stride < p_.rows ? row_at + stride * p_.row_bytes : 0;
      Slots values, weights, shifts;
      uint32_t pass = 0;
      if (kIsModulated) enter_batch(row);
      do {
        add_residual(tile_of(pass), row, next_at, values);
        // Here, so that the load overlaps the sum across warps.
        load_weights(tile_of(pass), weights);
        stats_.add(p_, values, tile_of(pass), {pass, pass_lines_, tile_start_, tile_lines_},
                   [&] { load_shifts(tile_of(pass), shifts); });
      } while (!one_pass && (pass += pass_lines_) < p_.row_lines);

      const RowStats stats = stats_.take(p_);
      pass = 0;
      do {
        if (!one_pass) {
          tile_of(pass).template load_lines<kLines>(p_.new_residual + row_at, values);
          load_weights(tile_of(pass), weights);
          load_shifts(tile_of(pass), shifts);
        }
        normalise(tile_of(pass), values, weights, shifts, stats);
        store_output(tile_of(pass), row_at, values);
      } while (!one_pass && (pass += pass_lines_) < p_.row_lines);
    }
    link_.close();
  }

 private:
  static constexpr uint32_t kLines = Algorithm::kTileLines;
  // The lines of the shift that there are registers for, beside the values and the weights.
  static constexpr uint32_t kEarlyShifts = kLines <= 4 ? kLines : 3;
  static constexpr uint32_t kElementBytes = VECTOR_BYTES / T::kCount;
  using GroupShape = typename Algorithm::GroupShape;
  using RowTile = Tile<kAlignment>;
  using Values = typename T::Values;

  MDTRT_INLINE RowTile tile_of(uint32_t pass) const {
    return {pass + tile_start_, tile_lines_, p_.row_bytes};
  }

  MDTRT_INLINE float load_scale() const {
    return RowTile::kAligned ? global<float>(p_.scale)
                             : __uint_as_float(load_bytes({p_.scale}, 4).x);
  }

  MDTRT_INLINE void load_weights(const RowTile& tile, Slots& weights) const {
    tile.template load_lines<kLines>(row_of(p_.weight), weights, true);
  }

  // With no shift it gives -0, which changes no bit.
  MDTRT_INLINE Vector load_shift(const RowTile& tile, uint32_t line) const {
    if (!p_.shift.address) return splat(kElementBytes == 2 ? 0x80008000 : 0x80000000);
    return tile.load(row_of(p_.shift), line);
  }

  MDTRT_INLINE void load_shifts(const RowTile& tile, Slots& shifts) const {
#pragma unroll
    for (uint32_t i = 0; kIsModulated && i < kEarlyShifts; ++i) shifts[i] = load_shift(tile, i);
  }

  // Leaves the tile of the new residual in `values` and in memory.
  MDTRT_INLINE void add_residual(const RowTile& tile, uint64_t row, uint64_t next_at,
                                 Slots& values) {
    const uint64_t row_at = row * p_.row_bytes;
    const bool is_short = tile.bytes() > 0 && tile.bytes() < tile_lines_ * LINE_BYTES;
    const uint32_t rotation =
        is_short ? p_.rotations[static_cast<uint32_t>(row) % GroupShape::members(p_.route)] : 0;
    Slots residual;
    tile.template load_lines<kLines>(p_.input + row_at, values);
    tile.prefetch_lines(p_.residual + row_at);
    const auto sum = [&] { sum_members<T, GroupShape>(values, p_.route); };
    Algorithm::all_reduce(link_, values, tile.lane_lines(), rotation, sum, [&] {
      tile.template load_lines<kLines>(p_.residual + row_at, residual);
      if (next_at) tile.prefetch_lines(p_.input + next_at);
      if (kIsModulated) bring_near(p_.gate, tile);
      if (kIsModulated && kEarlyShifts < kLines) bring_near(p_.shift, tile);
    });
    if (p_.bias) {
#pragma unroll
      for (uint32_t i = 0; i < kLines; ++i) values[i] = T::add(values[i], tile.load(p_.bias, i));
    }
    if (kIsModulated && __builtin_expect(p_.gate.address != 0, 0)) apply_gate(tile, values);
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      values[i] = T::add(values[i], residual[i]);
      tile.store(p_.new_residual + row_at, i, values[i]);
    }
  }

  // Where the row of `parameter` that goes with the current batch entry lies.
  MDTRT_INLINE uint64_t row_of(const NormParameter& parameter) const {
    if (!kIsModulated || !parameter.is_per_batch) return parameter.address;
    return parameter.address + (batch_at_ << parameter.is_wide);
  }

  MDTRT_INLINE void enter_batch(uint64_t row) {
    if (!(p_.weight.is_per_batch | p_.shift.is_per_batch | p_.gate.is_per_batch)) return;
    const bool is_small = (row | p_.batch_rows) >> 32 == 0;
    batch_at_ =
        p_.row_bytes * (is_small ? uint32_t(row) / uint32_t(p_.batch_rows) : row / p_.batch_rows);
  }

  // There are too few registers to hold it while the sum is under way.
  MDTRT_INLINE void bring_near(const NormParameter& parameter, const RowTile& tile) const {
    if (parameter.address)
      tile.template prefetch_near_lines<kLines>(row_of(parameter), parameter.is_wide);
  }

  MDTRT_INLINE Values load_wide(uint64_t address, const RowTile& tile, uint32_t line) const {
    Values wide;
#pragma unroll
    for (int i = 0; i < T::kCount / Fp32::kCount; ++i) {
      const int32_t skipped = i * VECTOR_BYTES;
      const Vector part = RowTile::load_at(address + 2 * tile.offset(line) + skipped,
                                           2 * tile.left(line) - skipped);
      memcpy(wide.at + i * Fp32::kCount, &part, sizeof(part));
    }
    return wide;
  }

  static MDTRT_INLINE bool is_wide(const NormParameter& parameter) {
    return kElementBytes == 2 && parameter.is_wide;
  }

  template <class Body>
  static MDTRT_INLINE void each_line(const RowTile& tile, Body body) {
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      if (i >= tile.lines()) break;
      body(i);
    }
  }

  // Here and below, branches stay outside the loops, so that the lines' loads overlap.
  MDTRT_INLINE void apply_gate(const RowTile& tile, Slots& values) const {
    const auto multiply = [&](uint32_t i, const Values& gate) {
      Values sum = T::widen(values[i]);
#pragma unroll
      for (int j = 0; j < T::kCount; ++j) sum.at[j] *= gate.at[j];
      values[i] = T::round(sum);
    };
    if (__builtin_expect(is_wide(p_.gate), 0)) {
      return each_line(tile, [&](uint32_t i) { multiply(i, load_wide(row_of(p_.gate), tile, i)); });
    }
    Slots gates;
    tile.template load_lines<kLines>(row_of(p_.gate), gates, true);
    each_line(tile, [&](uint32_t i) { multiply(i, T::widen(gates[i])); });
  }

  MDTRT_INLINE void normalise(const RowTile& tile, Slots& values, const Slots& weights,
                              Slots& shifts, RowStats stats) const {
    const auto apply = [&](uint32_t i, const Values& weight, const Values& shift) {
      Values y = T::widen(values[i]);
#pragma unroll
      for (int j = 0; j < T::kCount; ++j) {
        const float gain = p_.weight_offset + weight.at[j];
        y.at[j] = kIsModulated
                      ? fmaf((y.at[j] - stats.mean) * stats.inverse_deviation, gain, shift.at[j])
                      : y.at[j] * stats.inverse_deviation * gain;
      }
      values[i] = T::round(y);
    };
    const bool has_wide_shift = kIsModulated && p_.shift.address && is_wide(p_.shift);
    if (__builtin_expect(!is_wide(p_.weight) && !has_wide_shift, 1)) {
      return each_line(tile, [&](uint32_t i) {
        apply(i, T::widen(weights[i]), kIsModulated ? T::widen(shifts[i]) : Values{});
        const uint32_t later = i + kEarlyShifts;
        if (kIsModulated && later < kLines) shifts[later] = load_shift(tile, later);
      });
    }
    // Loading anew frees the registers that wide values need.
    each_line(tile, [&](uint32_t i) {
      const uint64_t weight = row_of(p_.weight);
      if (!kIsModulated) return apply(i, load_wide(weight, tile, i), {});
      apply(i, is_wide(p_.weight) ? load_wide(weight, tile, i) : T::widen(tile.load(weight, i)),
            has_wide_shift ? load_wide(row_of(p_.shift), tile, i) : T::widen(load_shift(tile, i)));
    });
  }

  MDTRT_INLINE void store_output(const RowTile& tile, uint64_t row_at, const Slots& values) const {
    const uint64_t first_element = row_at / kElementBytes;
    if (p_.quant == QuantKind::None) {
      each_line(tile, [&](uint32_t i) { tile.store(p_.output + row_at, i, values[i]); });
    } else if (p_.quant == QuantKind::Fp8) {
      const Divisor scale(scale_);
      each_line(tile, [&](uint32_t i) {
        tile.store(p_.output + first_element, i, to_fp8(T::widen(values[i]), scale));
      });
    } else {
      each_line(tile, [&](uint32_t i) {
        const auto block = to_nvfp4(T::widen(values[i]), scale_);
        tile.store(p_.output + first_element / 2, i, block.packed);
        const uint64_t element = first_element + tile.offset(i) / kElementBytes;
        if (tile.left(i) > 0 && lane_id() % (kNvfp4Block / T::kCount) == 0) {
          global<uint8_t>(p_.block_scales + element / kNvfp4Block) = block.block_scale;
        }
      });
    }
  }

  const NormParams& p_;
  Link<GroupShape> link_;
  std::conditional_t<kIsModulated, MeanAndVariance<T, kLines>, MeanSquare<T, kLines>> stats_;
  // In lines: this warp's tile, where it starts in a pass, and what all the row's warps cover.
  const uint32_t tile_lines_;
  const uint32_t tile_start_;
  const uint32_t pass_lines_;
  float scale_ = 1;
  // Where the current batch entry starts in a parameter that has the type of the data.
  uint64_t batch_at_ = 0;
};

}  // namespace mdtrt
