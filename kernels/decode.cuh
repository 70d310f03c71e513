// The fused norm at decoding sizes: a one-shot in which the blocks along x take one row, once.
//
// Such a call takes about as long as one warp's instructions do, and a jump over many others costs
// a miss in the instruction cache. So there is no loop, and the usual call has an ending of its
// own, with nothing in it for faults, long waits or rare options. The loads other than x's run
// while the lines are under way, as far as there are registers.
#pragma once

#include "norm_steps.cuh"
#include "row_tile.cuh"
#include "single_step.cuh"

namespace mdtrt {

template <class T, class GroupShape, bool kIsModulated>
MDTRT_INLINE void run_decode(const NormParams& p) {
  constexpr uint32_t kLines = GroupShape::kLinesPerRank;
  // They then get the residual's registers. Spilling would cost more than the wait.
  constexpr bool kLoadsShiftsLate = kLines == 4;
  using Tile = PlainTile<kLines>;
  using Stats = StatsOf<T, Tile, kIsModulated>;

  ReduceScratch<typename Stats::Entry, true> scratch(p, gridDim.x * block_warps() * kLines);
  SingleStep<GroupShape> link(p.route);
  NormSteps<T, Tile, kLines, kIsModulated> steps(p);
  Tile tile(p);
  // Even if these lines are in the cache, that finds their pages while the kernel before this one
  // ends.
  link.prefetch_phases();
#pragma unroll
  for (uint32_t i = 0; i < kLines; ++i) {
    prefetch(tile.address(p.input, i));
    prefetch(tile.address(p.residual, i));
    prefetch(tile.template address_in<true>(p.weight, i));
    if (kIsModulated) prefetch(tile.template address_in<true>(p.shift, i), p.shift.address);
  }
  wait_for_previous_kernel();

  Slots values, residual, biases, weights, shifts;
  link.open();
  steps.load_lines(tile, p.input, values);
  link.push(values, tile.lane_slots());
  steps.load_lines(tile, p.residual, residual);
  steps.load_weights(tile, weights);
  if (!kLoadsShiftsLate) steps.load_shifts(tile, shifts);
  steps.load_biases(tile, biases);
  steps.load_scale();
  scratch.set_up();
  scratch.meet();

  const auto row_stats = [&](auto is_usual, auto meanwhile) {
    sum_members<T, GroupShape>(values, p.route);
    steps.add_biases(values, biases);
    if (!is_usual.value) steps.apply_gate(tile, values);
    steps.add_residual(tile, values, residual);
    Stats stats;
    const auto share = [&](auto own) {
      return scratch.template share<!is_usual.value>(own, tile, meanwhile);
    };
    stats.add(p, share, values, tile, [&] {
      if (kLoadsShiftsLate) steps.load_shifts(tile, shifts);
    });
    return stats.take(p);
  };
  if (__builtin_expect(link.arrives_within(p.quick_polls, values), 1)) {
    const RowStats stats = row_stats(std::true_type{}, [&] { link.release(), link.announce(); });
    exit_if(steps.finish_usually(tile, values, weights, shifts, stats));
    steps.store_fp8(tile, values);
    exit_if(true);
  } else {
    link.announce();
    link.wait(values);
    steps.finish(tile, values, weights, shifts, row_stats(std::false_type{}, [] {}));
    link.close(scratch.fault());
  }
}

}  // namespace mdtrt
