// The fused all-reduce, bias, residual, RMSNorm and quantisation.
//
// The blocks along x, which form a cluster, take a row at a time, and each warp a span of that row.
// A row that fits in their registers is read once. A wider one takes several passes, and is read
// back from the new residual for the norm.
#pragma once

#include "link.cuh"
#include "quantize.cuh"
#include "reduce.cuh"
#include "row_sum.cuh"
#include "tensor.cuh"

namespace mdtrt {

template <class T, class Algorithm, Fit kFit>
class FusedNorm {
 public:
  MDTRT_INLINE explicit FusedNorm(const NormParams& p)
      : p_(p),
        link_(p.route),
        span_lines_(Team::kIsFixed ? kLines : p.span_lines),
        span_start_((blockIdx.x * block_warps() + warp_in_block()) * span_lines_),
        pass_lines_(gridDim.x * block_warps() * span_lines_) {}

  MDTRT_INLINE void run() {
    const uint32_t stride = gridDim.y;
    const bool one_pass = Team::kIsFixed || pass_lines_ >= p_.row_lines;
    span_of(0).prefetch_lines(p_.weight);
    wait_for_previous_kernel();
    link_.open();
    if (p_.quant != QuantKind::None) scale_ = load_scale();

    for (uint64_t row = blockIdx.y; row < p_.rows; row += stride) {
      const uint64_t row_at = row * p_.row_bytes;
      const uint64_t next_at = row + stride < p_.rows ? row_at + stride * p_.row_bytes : 0;
      Slots values, weights;
      uint32_t pass = 0;
      do {
        add_residual(span_of(pass), row, next_at, values);
        // Here, so that the load overlaps the sum across warps.
        load_weights(span_of(pass), weights);
        add_squares(pass, values);
      } while (!one_pass && (pass += pass_lines_) < p_.row_lines);

      const float inverse = rsqrtf(fmaf(squares_.take(), p_.inverse_hidden, p_.epsilon));
      pass = 0;
      do {
        if (!one_pass) {
          span_of(pass).template load_lines<kLines>(p_.new_residual + row_at, values);
          load_weights(span_of(pass), weights);
        }
        store_output(span_of(pass), row_at, values, weights, inverse);
      } while (!one_pass && (pass += pass_lines_) < p_.row_lines);
    }
    link_.close();
  }

 private:
  static constexpr uint32_t kLines = Algorithm::kSpanLines;
  static constexpr uint32_t kElementBytes = VECTOR_BYTES / T::kCount;
  using Team = typename Algorithm::Team;
  using RowSpan = Span<kFit>;
  using Values = typename T::Values;

  MDTRT_INLINE RowSpan span_of(uint32_t pass) const {
    return {pass + span_start_, span_lines_, p_.row_bytes};
  }

  MDTRT_INLINE float load_scale() const {
    return RowSpan::kAligned ? global<float>(p_.scale)
                             : __uint_as_float(load_bytes({p_.scale}, 4).x);
  }

  MDTRT_INLINE void load_weights(const RowSpan& span, Slots& weights) const {
    span.template load_lines<kLines>(p_.weight, weights, true);
  }

  // Leaves the span of the new residual in `values` and in memory.
  MDTRT_INLINE void add_residual(const RowSpan& span, uint64_t row, uint64_t next_at,
                                 Slots& values) {
    const uint64_t row_at = row * p_.row_bytes;
    const bool is_short = span.bytes() > 0 && span.bytes() < span_lines_ * LINE_BYTES;
    const uint32_t turn =
        is_short ? p_.turns[static_cast<uint32_t>(row) % Team::members(p_.route)] : 0;
    Slots residual;
    span.template load_lines<kLines>(p_.input + row_at, values);
    span.prefetch_lines(p_.residual + row_at);
    const auto sum = [&] { sum_members<T, Team>(values, p_.route); };
    Algorithm::all_reduce(link_, values, span.lane_lines(), turn, sum, [&] {
      span.template load_lines<kLines>(p_.residual + row_at, residual);
      if (next_at) span.prefetch_lines(p_.input + next_at);
    });
    if (p_.bias) {
#pragma unroll
      for (uint32_t i = 0; i < kLines; ++i) values[i] = T::add(values[i], span.load(p_.bias, i));
    }
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      values[i] = T::add(values[i], residual[i]);
      span.store(p_.new_residual + row_at, i, values[i]);
    }
  }

  MDTRT_INLINE void add_squares(uint32_t pass, const Slots& values) {
    const uint32_t lines = span_of(pass).lines();
    float terms[kLines] = {};
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      if (i >= lines) break;
#pragma unroll
      for (float value : T::widen(values[i]).at) terms[i] = fmaf(value, value, terms[i]);
    }
    squares_.add(terms, span_start_, span_lines_, pass, pass_lines_);
  }

  MDTRT_INLINE Values wide_weight(const RowSpan& span, uint32_t line) const {
    Values weight;
#pragma unroll
    for (int i = 0; i < T::kCount / Fp32::kCount; ++i) {
      const int32_t skipped = i * VECTOR_BYTES;
      const Vector part = RowSpan::load_at(p_.weight + 2 * span.offset(line) + skipped,
                                           2 * span.left(line) - skipped);
      memcpy(weight.at + i * Fp32::kCount, &part, sizeof(part));
    }
    return weight;
  }

  MDTRT_INLINE void store_output(const RowSpan& span, uint64_t row_at, Slots& values,
                                 const Slots& weights, float inverse) const {
    const auto each_line = [&](auto body) {
#pragma unroll
      for (uint32_t i = 0; i < kLines; ++i) {
        if (i >= span.lines()) break;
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
      each_line([&](uint32_t i) { normalise(i, wide_weight(span, i)); });
    } else {
      each_line([&](uint32_t i) { normalise(i, T::widen(weights[i])); });
    }

    const uint64_t first_element = row_at / kElementBytes;
    if (p_.quant == QuantKind::None) {
      each_line([&](uint32_t i) { span.store(p_.output + row_at, i, values[i]); });
    } else if (p_.quant == QuantKind::Fp8) {
      const Divisor scale(scale_);
      each_line([&](uint32_t i) {
        span.store(p_.output + first_element, i, to_fp8(T::widen(values[i]), scale));
      });
    } else {
      each_line([&](uint32_t i) {
        const auto block = to_nvfp4(T::widen(values[i]), scale_);
        span.store(p_.output + first_element / 2, i, block.packed);
        const uint64_t element = first_element + span.offset(i) / kElementBytes;
        if (span.left(i) > 0 && lane_id() % (kNvfp4Block / T::kCount) == 0) {
          global<uint8_t>(p_.block_scales + element / kNvfp4Block) = block.block_scale;
        }
      });
    }
  }

  const NormParams& p_;
  Link<Team> link_;
  RowSum<kLines> squares_;
  // In lines: this warp's span, where it starts in a pass, and what all the row's warps cover.
  const uint32_t span_lines_;
  const uint32_t span_start_;
  const uint32_t pass_lines_;
  float scale_ = 1;
};

}  // namespace mdtrt
