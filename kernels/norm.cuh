// The fused all-reduce, bias, residual, RMSNorm and quantisation.
//
// The blocks along x, which form a cluster, take a row at a time, and each warp a tile of that row.
// A row that fits in their registers is read once. A wider one takes several passes, and is read
// back from the new residual for the norm.
#pragma once

#include "link.cuh"
#include "quantize.cuh"
#include "reduce.cuh"
#include "row_sum.cuh"
#include "tensor.cuh"

namespace mdtrt {

template <class T, class Algorithm, Alignment kAlignment>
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
    tile_of(0).prefetch_lines(p_.weight);
    wait_for_previous_kernel();
    link_.open();
    if (p_.quant != QuantKind::None) scale_ = load_scale();

    for (uint64_t row = blockIdx.y; row < p_.rows; row += stride) {
      const uint64_t row_at = row * p_.row_bytes;
      const uint64_t next_at = row + stride < p_.rows ? row_at + stride * p_.row_bytes : 0;
      Slots values, weights;
      uint32_t pass = 0;
      do {
        add_residual(tile_of(pass), row, next_at, values);
        // Here, so that the load overlaps the sum across warps.
        load_weights(tile_of(pass), weights);
        add_squares(pass, values);
      } while (!one_pass && (pass += pass_lines_) < p_.row_lines);

      const float inverse = rsqrtf(fmaf(squares_.take(), p_.inverse_hidden, p_.epsilon));
      pass = 0;
      do {
        if (!one_pass) {
          tile_of(pass).template load_lines<kLines>(p_.new_residual + row_at, values);
          load_weights(tile_of(pass), weights);
        }
        store_output(tile_of(pass), row_at, values, weights, inverse);
      } while (!one_pass && (pass += pass_lines_) < p_.row_lines);
    }
    link_.close();
  }

 private:
  static constexpr uint32_t kLines = Algorithm::kTileLines;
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
    tile.template load_lines<kLines>(p_.weight, weights, true);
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
    });
    if (p_.bias) {
#pragma unroll
      for (uint32_t i = 0; i < kLines; ++i) values[i] = T::add(values[i], tile.load(p_.bias, i));
    }
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      values[i] = T::add(values[i], residual[i]);
      tile.store(p_.new_residual + row_at, i, values[i]);
    }
  }

  MDTRT_INLINE void add_squares(uint32_t pass, const Slots& values) {
    const uint32_t lines = tile_of(pass).lines();
    float terms[kLines] = {};
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      if (i >= lines) break;
#pragma unroll
      for (float value : T::widen(values[i]).at) terms[i] = fmaf(value, value, terms[i]);
    }
    squares_.add(terms, tile_start_, tile_lines_, pass, pass_lines_);
  }

  MDTRT_INLINE Values wide_weight(const RowTile& tile, uint32_t line) const {
    Values weight;
#pragma unroll
    for (int i = 0; i < T::kCount / Fp32::kCount; ++i) {
      const int32_t skipped = i * VECTOR_BYTES;
      const Vector part = RowTile::load_at(p_.weight + 2 * tile.offset(line) + skipped,
                                           2 * tile.left(line) - skipped);
      memcpy(weight.at + i * Fp32::kCount, &part, sizeof(part));
    }
    return weight;
  }

  MDTRT_INLINE void store_output(const RowTile& tile, uint64_t row_at, Slots& values,
                                 const Slots& weights, float inverse) const {
    const auto each_line = [&](auto body) {
#pragma unroll
      for (uint32_t i = 0; i < kLines; ++i) {
        if (i >= tile.lines()) break;
        body(i);
      }
    };
    const auto normalise = [&](uint32_t i, const Values& weight) {
      Values y = T::widen(values[i]);
#pragma unroll
      for (int j = 0; j < T::kCount; ++j) {
        y.at[j] = y.at[j] * inverse * (p_.weight_offset + weight.at[j]);
      }
      values[i] = T::round(y);
    };
    if (kElementBytes == 2 && p_.wide_weight) {
      each_line([&](uint32_t i) { normalise(i, wide_weight(tile, i)); });
    } else {
      each_line([&](uint32_t i) { normalise(i, T::widen(weights[i])); });
    }

    const uint64_t first_element = row_at / kElementBytes;
    if (p_.quant == QuantKind::None) {
      each_line([&](uint32_t i) { tile.store(p_.output + row_at, i, values[i]); });
    } else if (p_.quant == QuantKind::Fp8) {
      const Divisor scale(scale_);
      each_line([&](uint32_t i) {
        tile.store(p_.output + first_element, i, to_fp8(T::widen(values[i]), scale));
      });
    } else {
      each_line([&](uint32_t i) {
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
  RowSum<kLines> squares_;
  // In lines: this warp's tile, where it starts in a pass, and what all the row's warps cover.
  const uint32_t tile_lines_;
  const uint32_t tile_start_;
  const uint32_t pass_lines_;
  float scale_ = 1;
};

}  // namespace mdtrt
