// What the norm computes from a tile's sums, value by value.
//
// Branches stay outside the loops over lines, so that the lines' loads overlap.
#pragma once

#include "quantize.cuh"
#include "row_stats.cuh"
#include "tensor.cuh"

namespace mdtrt {

// A word of -0 for elements of this size. Adding that changes no bit.
template <uint32_t kBytes>
constexpr uint32_t kNegativeZeros = kBytes == 2 ? 0x80008000 : 0x80000000;

template <uint32_t kBytes, uint32_t kWord = kNegativeZeros<kBytes>>
__device__ const Vector no_shift = {kWord, kWord, kWord, kWord};

template <class T, class Tile, uint32_t kLines, bool kIsModulated>
class NormSteps {
 public:
  MDTRT_INLINE explicit NormSteps(const NormParams& p) : p_(p) {}

  MDTRT_INLINE void load_scale() {
    if (p_.quant == QuantKind::None) return;
    scale_ =
        Tile::kAligned ? global<float>(p_.scale) : __uint_as_float(load_bytes({p_.scale}, 4).x);
  }

  static MDTRT_INLINE void load_lines(const Tile& tile, uint64_t tensor, Slots& values) {
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) values[i] = tile.read(tile.address(tensor, i), i, false);
  }

  // These two serve only the usual finish.
  MDTRT_INLINE void load_weights(const Tile& tile, Slots& weights) const {
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) weights[i] = load<true>(weight(), tile, i);
  }

  MDTRT_INLINE void load_shifts(const Tile& tile, Slots& shifts) const {
    if constexpr (kIsModulated) {
#pragma unroll
      for (uint32_t i = 0; i < kEarlyShifts; ++i) shifts[i] = load_shift(tile, i);
    }
  }

  MDTRT_INLINE void load_biases(const Tile& tile, Slots& biases) const {
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) biases[i] = load_addend<true>({p_.bias}, tile, i);
  }

  static MDTRT_INLINE void add_biases(Slots& values, const Slots& biases) {
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) values[i] = T::add(values[i], biases[i]);
  }

  MDTRT_INLINE void apply_gate(const Tile& tile, Slots& values) const {
    if (!kIsModulated || __builtin_expect(!p_.gate.address, 1)) return;
    const auto multiply = [&](uint32_t i, const Values& gate) {
      Values sum = T::widen(values[i]);
#pragma unroll
      for (int j = 0; j < T::kCount; ++j) sum.at[j] *= gate.at[j];
      values[i] = T::round(sum);
    };
    if (__builtin_expect(is_wide(p_.gate), 0)) {
      return each_slot(tile, [&](uint32_t i) { multiply(i, load_wide(p_.gate, tile, i)); });
    }
    each_slot(tile, [&](uint32_t i) { multiply(i, T::widen(load<false>(p_.gate, tile, i))); });
  }

  // Leaves the tile of the new residual in `values` and in memory.
  MDTRT_INLINE void add_residual(const Tile& tile, Slots& values, const Slots& residual) const {
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      values[i] = T::add(values[i], residual[i]);
      store(tile, p_.new_residual, i, values[i]);
    }
  }

  // Normalises and stores. `own` is for the row of this lane's own slot.
  MDTRT_INLINE void finish(Tile& tile, Slots& values, const Slots& weights, Slots& shifts,
                           RowStats own) const {
    const bool has_wide_shift = kIsModulated && p_.shift.address && is_wide(p_.shift);
    const bool is_mixed = kIsModulated && tile.is_mixed();
    if (__builtin_expect(!is_wide(p_.weight) && !has_wide_shift && !is_mixed, 1)) {
      if (__builtin_expect(finish_usually(tile, values, weights, shifts, own), 1)) return;
    } else {
      // Loading anew frees the registers that wide values need.
      each_slot(tile, [&](uint32_t i) {
        if (!kIsModulated) return normalise(tile, values, i, load_wide(weight(), tile, i), {}, own);
        normalise(tile, values, i,
                  is_wide(p_.weight) ? load_wide(p_.weight, tile, i)
                                     : T::widen(load<false>(p_.weight, tile, i)),
                  has_wide_shift ? load_wide(p_.shift, tile, i)
                                 : T::widen(load_addend<false>(p_.shift, tile, i)),
                  own);
      });
    }
    tile.free_predicates();
    if (p_.quant == QuantKind::None) {
      each_slot(tile, [&](uint32_t i) { store(tile, p_.output, i, values[i]); });
    } else if (p_.quant == QuantKind::Fp8) {
      store_fp8(tile, values);
    } else {
      store_nvfp4(tile, values);
    }
  }

  // The same if the tile is not mixed and no parameter is wide. Returns false, and leaves the
  // results in `values`, if they are still to be quantised.
  MDTRT_INLINE bool finish_usually(const Tile& tile, Slots& values, const Slots& weights,
                                   Slots& shifts, RowStats own) const {
    // A mask, since a test would become a branch in each line.
    const int32_t unless_quantised = pinned(p_.quant == QuantKind::None ? ~0u : 0u);
    each_slot(tile, [&](uint32_t i) {
      normalise(tile, values, i, T::widen(weights[i]),
                kIsModulated ? T::widen(shifts[i]) : Values{}, own);
      const uint32_t later = i + kEarlyShifts;
      if (kIsModulated && later < kLines) shifts[later] = load_shift(tile, later);
      store_vector<Tile::kAligned>(tile.address(p_.output, i), tile.left(i) & unless_quantised,
                                   values[i]);
    });
    return p_.quant == QuantKind::None;
  }

  MDTRT_INLINE void store_fp8(const Tile& tile, const Slots& values) const {
    const std::conditional_t<kElementBytes == 2, NarrowDivisor, Divisor> scale(scale_);
    each_slot(tile, [&](uint32_t i) {
      store(tile, p_.output, i, pinned(to_fp8(T::widen(values[i]), scale)));
    });
  }

 private:
  // The lines of the shift that there are registers for, beside the values and the weights.
  static constexpr uint32_t kEarlyShifts = kLines <= 4 ? kLines : 3;
  static constexpr uint32_t kElementBytes = VECTOR_BYTES / T::kCount;
  using Values = typename T::Values;

  static MDTRT_INLINE bool is_wide(const NormParameter& parameter) {
    return kElementBytes == 2 && parameter.is_wide;
  }

  MDTRT_INLINE NormParameter weight() const {
    return kIsModulated ? p_.weight : NormParameter{p_.weight.address};
  }

  template <bool kIsQuick>
  static MDTRT_INLINE Vector load(const NormParameter& parameter, const Tile& tile, uint32_t slot) {
    return tile.read(tile.template address_in<kIsQuick>(parameter, slot), slot, true);
  }

  // If the parameter is absent it gives -0.
  template <bool kIsQuick>
  static MDTRT_INLINE Vector load_addend(const NormParameter& parameter, const Tile& tile,
                                         uint32_t slot) {
    if (!parameter.address) return splat(kNegativeZeros<kElementBytes>);
    return load<kIsQuick>(parameter, tile, slot);
  }

  // The same for the usual finish. With many lines, reading the zeros takes fewer instructions.
  MDTRT_INLINE Vector load_shift(const Tile& tile, uint32_t slot) const {
    if constexpr (Tile::kIsPlain) {
      return load_addend<true>(p_.shift, tile, slot);
    } else {
      const uint64_t zeros = __cvta_generic_to_global(&no_shift<kElementBytes>);
      return tile.read(tile.address_in_or(p_.shift, slot, zeros), slot, true);
    }
  }

  static MDTRT_INLINE Values load_wide(const NormParameter& parameter, const Tile& tile,
                                       uint32_t slot) {
    const uint64_t address = tile.template address_in<!kIsModulated, 2>(parameter, slot);
    Values wide;
#pragma unroll
    for (int i = 0; i < T::kCount / Fp32::kCount; ++i) {
      const int32_t skipped = i * VECTOR_BYTES;
      const Vector part =
          load_vector<Tile::kAligned>(address + skipped, 2 * tile.left(slot) - skipped, true);
      memcpy(wide.at + i * Fp32::kCount, &part, sizeof(part));
    }
    return wide;
  }

  template <class Packed>
  static MDTRT_INLINE void store(const Tile& tile, uint64_t tensor, uint32_t slot, Packed value) {
    const uint64_t address = tile.template address<VECTOR_BYTES / sizeof(Packed)>(tensor, slot);
    store_vector<Tile::kAligned>(address, tile.left(slot), value);
  }

  template <class Body>
  static MDTRT_INLINE void each_slot(const Tile& tile, Body body) {
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      if (i >= tile.slots()) break;
      body(i);
    }
  }

  MDTRT_INLINE void normalise(const Tile& tile, Slots& values, uint32_t slot, const Values& weight,
                              const Values& shift, RowStats own) const {
    const float scale = tile.of_slot(slot, own.inverse_deviation);
    const float mean = kIsModulated ? tile.of_slot(slot, own.mean) : 0;
    const float offset = p_.weight_offset * scale;
    Values y = T::widen(values[slot]);
#pragma unroll
    for (int j = 0; j < T::kCount; ++j) {
      const float gain = fmaf(weight.at[j], scale, offset);
      y.at[j] = kIsModulated ? fmaf(y.at[j] - mean, gain, shift.at[j]) : y.at[j] * gain;
    }
    values[slot] = T::round(y);
  }

  MDTRT_INLINE void store_nvfp4(const Tile& tile, const Slots& values) const {
    each_slot(tile, [&](uint32_t i) {
      const auto block = to_nvfp4(T::widen(values[i]), scale_);
      store(tile, p_.output, i, block.packed);
      if (tile.left(i) > 0 && tile.lane() % (kNvfp4Block / T::kCount) == 0) {
        const uint64_t element = tile.template address<kElementBytes>(0, i);
        global<uint8_t>(p_.block_scales + element / kNvfp4Block) = block.block_scale;
      }
    });
  }

  const NormParams& p_;
  float scale_ = 1;
};

template <class T, class Tile, bool kIsModulated>
using StatsOf = std::conditional_t<kIsModulated, MeanAndVariance<T, Tile>, MeanSquare<T, Tile>>;

}  // namespace mdtrt
