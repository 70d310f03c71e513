// All-reduce in two link crossings: each member combines its share of a span's lines, then pushes
// the rounded result to the others. Warps run through their spans at their own pace, so the two
// phases of different spans overlap with no barrier.
#pragma once

#include "link.cuh"
#include "reduce.cuh"
#include "tensor.cuh"

namespace mdtrt {

template <class Members>
struct TwoShot {
  using Team = Members;
  // A span is `depth` lines for each member, so with no turn its i-th line is slot i.
  static constexpr uint32_t kSpanLines = Team::kSlots;

  // As OneShot::all_reduce. A short span has lines only for the first members, so `turn`, which is
  // the same on all of them, hands each share that many members further round the group.
  template <class CombineSlots, class Meanwhile>
  static MDTRT_INLINE void all_reduce(Link<Team>& link, Slots& values, uint32_t lines,
                                      uint32_t turn, CombineSlots combine, Meanwhile meanwhile) {
    const Route& route = link.route();
    const uint32_t depth = Team::depth(route), first_own = route.position * depth;
    const uint32_t slots = Team::members(route) * depth;
    const uint32_t shift = turn * depth;
    uint32_t span = low_bits(lines);
    if (shift) {
      span = (span << shift | span >> (slots - shift)) & low_bits(slots);
      rotate(values, slots - shift, slots);
    }
    const uint32_t own_share = (span >> first_own & low_bits(depth)) * Team::first_slots(route);
    link.send(values, span, Receivers::kGetTheirOwn);
    link.receive(values, own_share, Receivers::kGetTheirOwn);
    combine();
    link.template send<Team::kDepth>(values, own_share, Receivers::kGetTheSame);
    meanwhile();
    link.receive(values, span, Receivers::kGetTheSame);
    if (shift) rotate(values, shift, slots);
  }

 private:
  // Rotates the first `count` slots so that `first` leads. The copy is in local memory.
  static MDTRT_INLINE void rotate(Slots& values, uint32_t first, uint32_t count) {
    Slots copy;
#pragma unroll
    for (uint32_t i = 0; i < SLOTS; ++i) copy[i] = values[i];
#pragma unroll
    for (uint32_t i = 0; i < SLOTS; ++i) {
      if (i < count) values[i] = copy[first + i - (first + i < count ? 0 : count)];
    }
  }
};

template <Fit kFit>
MDTRT_INLINE void run_two_shot(const PiecesParams& p) {
  const uint32_t span_lines = p.route.members * p.route.depth;
  const uint32_t stride = gridDim.x * block_warps() * span_lines;
  Link<AnyTeam> link(p.route);
  wait_for_previous_kernel();
  link.open();
  for (uint64_t line = warp_in_grid() * span_lines; line * LINE_BYTES < p.bytes; line += stride) {
    const Span<kFit> span(line, span_lines, p.bytes);
    Slots values;
    span.template load_lines<SLOTS>(p.input.address, values);
    TwoShot<AnyTeam>::all_reduce(
        link, values, span.lane_lines(), 0, [&] { combine_members(values, p); },
        [&] { Span<kFit>(line + stride, span_lines, p.bytes).prefetch_lines(p.input.address); });
#pragma unroll
    for (uint32_t i = 0; i < SLOTS; ++i) span.store(p.output.address, i, values[i]);
  }
  link.close();
}

}  // namespace mdtrt
