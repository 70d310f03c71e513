// All-reduce in one link crossing: every member pushes its lines to every other, and all combine.
#pragma once

#include "link.cuh"
#include "reduce.cuh"

namespace mdtrt {

template <class Members>
struct OneShot {
  using Team = Members;
  // A span is `depth` lines.
  static constexpr uint32_t kSpanLines = Team::kDepth;

  // Replaces this lane's `lines` of a span in `values` by their reduction. `combine()` reduces the
  // slots, and `meanwhile()` runs while data is under way. Only two-shot has a use for a turn.
  template <class CombineSlots, class Meanwhile>
  static MDTRT_INLINE void all_reduce(Link<Team>& link, Slots& values, uint32_t lines,
                                      uint32_t /*turn*/, CombineSlots combine,
                                      Meanwhile meanwhile) {
    const uint32_t slots = low_bits(lines) * Team::first_slots(link.route());
    repeat(values, Team::depth(link.route()));
    link.template send<Team::kDepth>(values, slots, Receivers::kGetTheSame);
    meanwhile();
    link.receive(values, slots, Receivers::kGetTheSame);
    combine();
  }
};

}  // namespace mdtrt
