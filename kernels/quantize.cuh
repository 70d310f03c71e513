// FP8 and NVFP4, as TensorRT's Quantize and DynamicQuantize layers define them.
#pragma once

#include <type_traits>

#include "floats.cuh"

namespace mdtrt {

// Divides many values by one. Multiplying by the reciprocal alone would round ties the wrong way,
// so the remainder corrects the quotient.
class Divisor {
 public:
  MDTRT_INLINE explicit Divisor(float divisor) : Divisor(divisor, __frcp_rn(divisor)) {}
  MDTRT_INLINE Divisor(float divisor, float inverse) : divisor_(divisor), inverse_(inverse) {}

  MDTRT_INLINE float divide(float value) const {
    const float rough = value * inverse_;
    const float exact = fmaf(-fmaf(rough, divisor_, -value), inverse_, rough);
    // An infinite quotient has a NaN for a remainder.
    return exact == exact ? exact : rough;
  }

 private:
  float divisor_;
  float inverse_;
};

// The same in two instructions, for 16-bit values on their way to FP8. With the reciprocal in two
// parts the quotient is off by 2^-44 at most. With so few bits, only a power of two over a divisor
// just below one comes that near to changing a tie, and rounding the low part up serves there.
class NarrowDivisor {
 public:
  // Both parts have one sign and neither is 0, so that an infinite value gives no NaN.
  MDTRT_INLINE explicit NarrowDivisor(float divisor) : high_(__frcp_rz(divisor)) {
    const float rest = fmaf(-high_, divisor, 1) * fabsf(high_) * 0x1.000002p0f;
    low_ = copysignf(fmaxf(rest, 0x1p-149f), divisor);
  }

  MDTRT_INLINE float divide(float value) const { return fmaf(value, high_, value * low_); }

 private:
  float high_, low_;
};

// Rounds to nearest even and saturates, for a format with no infinity. `value` is not a NaN.
template <int kExponentBits, int kMantissaBits, int kLargest>
MDTRT_INLINE uint32_t to_small_float(float value) {
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1, kDropped = 23 - kMantissaBits;
  constexpr uint32_t kLeastNormal = (128 - kBias) << 23;
  const float size = fminf(fabsf(value), kLargest);
  // Adding a power of two whose last place is the format's step makes the adder do the
  // rounding.
  const uint32_t binade = max(__float_as_uint(size) & 0x7f800000u, kLeastNormal);
  const uint32_t anchor = binade + (kDropped << 23);
  const uint32_t steps = __float_as_uint(size + __uint_as_float(anchor)) - anchor;
  const uint32_t sign = __float_as_uint(value) >> 31 << (kExponentBits + kMantissaBits);
  return sign | (((binade - kLeastNormal) >> kDropped) + steps);
}

MDTRT_INLINE uint32_t to_e4m3_pair(float low, float high) {
#if __CUDA_ARCH__ >= 900
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto one = [](float value) {
    return value == value ? to_small_float<4, 3, 448>(value) : 0x7fu;
  };
  return one(low) | one(high) << 8;
#endif
}

MDTRT_INLINE float from_e4m3(uint32_t code) {
  if ((code & 0x7f) == 0x7f) return __uint_as_float(0x7fffffffu);
  // The same fields in an fp32, which differs only in its exponent's bias.
  return __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120f;
}

template <int kCount, class Scale>
MDTRT_INLINE auto to_fp8(const Floats<kCount>& y, const Scale& scale) {
  uint16_t pairs[kCount / 2];
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    pairs[i / 2] = to_e4m3_pair(scale.divide(y.at[i]), scale.divide(y.at[i + 1]));
  }
  std::conditional_t<kCount == 8, uint64_t, uint32_t> packed;
  memcpy(&packed, pairs, sizeof(packed));
  return packed;
}

constexpr int kNvfp4Block = 16;

template <int kCount>
struct Nvfp4 {
  std::conditional_t<kCount == 8, uint32_t, uint16_t> packed = 0;
  // The same in the neighbouring lanes that make up a block.
  uint8_t block_scale;
};

// All lanes call this together.
template <int kCount>
MDTRT_INLINE Nvfp4<kCount> to_nvfp4(const Floats<kCount>& y, float scale) {
  float largest = 0;
#pragma unroll
  for (float value : y.at) largest = greatest(largest, fabsf(value));
#pragma unroll
  for (int far = 1; far < kNvfp4Block / kCount; far *= 2) {
    largest = greatest(largest, __shfl_xor_sync(kAllLanes, largest, far));
  }
  Nvfp4<kCount> result;
  result.block_scale = to_e4m3_pair(Divisor(scale).divide(Divisor(6).divide(largest)), 0);
  const float block_scale = from_e4m3(result.block_scale);
  const Divisor step(block_scale * scale);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    result.packed |= to_small_float<2, 1, 6>(step.divide(y.at[i])) << (4 * i);
  }
  if (!(fabsf(block_scale) > 0)) result.packed = 0;
  return result;
}

}  // namespace mdtrt
