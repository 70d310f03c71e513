// Combines the members' slots in group order. Each result ends up in every member's slots.
#pragma once

#include <type_traits>

#include "floats.cuh"
#include "group_shape.cuh"

namespace mdtrt {

// Calls `body` with the lines per rank as a constant, because registers cannot be indexed at run
// time.
template <class Body>
MDTRT_INLINE void with_lines_per_rank(uint32_t lines_per_rank, Body body) {
  if (lines_per_rank == 1) {
    body(std::integral_constant<uint32_t, 1>{});
  } else if (lines_per_rank == 2) {
    body(std::integral_constant<uint32_t, 2>{});
  } else {
    body(std::integral_constant<uint32_t, 4>{});
  }
}

// Copies the first member's slots to all the others'.
MDTRT_INLINE void repeat(Slots& values, uint32_t lines_per_rank) {
  with_lines_per_rank(lines_per_rank, [&](auto lines_per_rank) {
#pragma unroll
    for (uint32_t i = lines_per_rank.value; i < SLOTS; ++i)
      values[i] = values[i % lines_per_rank.value];
  });
}

// Copies the lines of the member with the slots `member` to all slots.
template <class GroupShape>
MDTRT_INLINE void take_member(Slots& values, uint32_t member, const Route& route) {
  with_lines_per_rank(GroupShape::lines_per_rank(route), [&](auto lines_per_rank) {
#pragma unroll
    for (uint32_t i = lines_per_rank.value; i < GroupShape::kSlots; ++i) {
      if (has(member, i)) values[i % lines_per_rank.value] = values[i];
    }
  });
  repeat(values, GroupShape::lines_per_rank(route));
}

// Sums in fp32.
template <class T, class GroupShape>
MDTRT_INLINE void sum_members(Slots& values, const Route& route) {
  with_lines_per_rank(GroupShape::lines_per_rank(route), [&](auto lines_per_rank) {
#pragma unroll
    for (uint32_t i = 0; i < lines_per_rank.value; ++i) {
      if (GroupShape::kIsFixed && GroupShape::members(route) == 2) {
        values[i] = T::add(values[i], values[(lines_per_rank.value + i) % SLOTS]);
        continue;
      }
      auto sum = T::widen(values[i]);
#pragma unroll
      for (uint32_t member = 1; member < SLOTS / lines_per_rank.value; ++member) {
        if (member >= GroupShape::members(route)) break;
        const auto term = T::widen(values[member * lines_per_rank.value + i]);
#pragma unroll
        for (int j = 0; j < T::kCount; ++j) sum.at[j] += term.at[j];
      }
      values[i] = T::round(sum);
    }
#pragma unroll
    for (uint32_t i = lines_per_rank.value; i < SLOTS; ++i)
      values[i] = values[i % lines_per_rank.value];
  });
}

template <class Int>
struct Integers {
  static constexpr int kCount = VECTOR_BYTES / sizeof(Int);
  struct Values {
    Int at[kCount];
  };
  static MDTRT_INLINE Values widen(Vector vector) { return bit_cast<Values>(vector); }
  static MDTRT_INLINE Vector round(Values values) { return bit_cast<Vector>(values); }
};

MDTRT_INLINE float combine_two(Combine how, float a, float b) {
  if (how == Combine::Min) return least(a, b);
  if (how == Combine::Max) return greatest(a, b);
  return how == Combine::Prod ? a * b : a + b;
}

template <class Int>
MDTRT_INLINE Int combine_two(Combine how, Int a, Int b) {
  if (how == Combine::Min) return a < b ? a : b;
  if (how == Combine::Max) return a > b ? a : b;
  // Unsigned, so that overflow wraps.
  const std::make_unsigned_t<Int> x = a, y = b;
  return static_cast<Int>(how == Combine::Prod ? x * y : x + y);
}

template <class T>
MDTRT_INLINE Vector fold(const Vector* first, const Route& route, Combine how) {
  auto result = T::widen(*first);
#pragma unroll 1
  for (uint32_t member = 1; member < route.members; ++member) {
    const auto next = T::widen(first[member * route.lines_per_rank]);
#pragma unroll
    for (int j = 0; j < T::kCount; ++j) result.at[j] = combine_two(how, result.at[j], next.at[j]);
  }
  if (how == Combine::Avg) {
#pragma unroll
    for (auto& value : result.at) value /= static_cast<int>(route.members);
  }
  return T::round(result);
}

// Every type and operation, as compact loops over a copy of the slots in local memory.
__device__ __noinline__ void fold_members(Vector* values, const PiecesParams& p) {
  for (Vector* line = values; line != values + p.route.lines_per_rank; ++line) {
    const auto as = [&](auto type) { return fold<decltype(type)>(line, p.route, p.combine); };
    *line = p.element == Element::Fp32    ? as(Fp32{})
            : p.element == Element::Fp16  ? as(Fp16{})
            : p.element == Element::Bf16  ? as(Bf16{})
            : p.element == Element::Int8  ? as(Integers<int8_t>{})
            : p.element == Element::Int32 ? as(Integers<int32_t>{})
                                          : as(Integers<int64_t>{});
  }
}

// A fixed group shape only sums floats.
template <class GroupShape>
MDTRT_INLINE void combine_members(Slots& values, const PiecesParams& p) {
  const bool is_sum = GroupShape::kIsFixed || p.combine == Combine::Sum;
  if (is_sum && p.element == Element::Bf16) {
    sum_members<Bf16, GroupShape>(values, p.route);
  } else if (is_sum && p.element == Element::Fp16) {
    sum_members<Fp16, GroupShape>(values, p.route);
  } else if (GroupShape::kIsFixed || (is_sum && p.element == Element::Fp32)) {
    sum_members<Fp32, GroupShape>(values, p.route);
  } else {
    Slots copy;
#pragma unroll
    for (uint32_t i = 0; i < SLOTS; ++i) copy[i] = values[i];
    fold_members(copy, p);
#pragma unroll
    for (uint32_t i = 0; i < SLOTS; ++i) values[i] = copy[i & (p.route.lines_per_rank - 1)];
  }
}

}  // namespace mdtrt
