// All-reduce in two link hops: each member combines its share of a tile's lines, then pushes
// the rounded result to the others. Warps run through their tiles at their own pace, so the two
// steps of different tiles overlap with no barrier.
#pragma once

#include "link.cuh"
#include "reduce.cuh"
#include "tensor.cuh"

namespace mdtrt {

template <class Members>
struct TwoShot {
  using GroupShape = Members;
  // A tile is `lines_per_rank` lines for each member, so with no rotation its i-th line is slot i.
  static constexpr uint32_t kTileLines = GroupShape::kSlots;

  // As OneShot::all_reduce. A short tile has lines only for the first members, so `rotation`, which
  // is the same on all of them, hands each share that many members further round the group.
  template <class CombineSlots, class Meanwhile>
  static MDTRT_INLINE void all_reduce(Link<GroupShape>& link, Slots& values, uint32_t lines,
                                      uint32_t rotation, CombineSlots combine,
                                      Meanwhile meanwhile) {
    const Route& route = link.route();
    const uint32_t lines_per_rank = GroupShape::lines_per_rank(route),
                   first_own = route.position * lines_per_rank;
    const uint32_t slots = GroupShape::members(route) * lines_per_rank;
    const uint32_t shift = rotation * lines_per_rank;
    uint32_t tile = low_bits(lines);
    if (shift) {
      tile = (tile << shift | tile >> (slots - shift)) & low_bits(slots);
      rotate(values, slots - shift, slots);
    }
    const uint32_t own_share =
        (tile >> first_own & low_bits(lines_per_rank)) * GroupShape::first_slots(route);
    link.send(values, tile, Receivers::kGetTheirOwn);
    link.receive(values, own_share, Receivers::kGetTheirOwn);
    combine();
    link.template send<GroupShape::kLinesPerRank>(values, own_share, Receivers::kGetTheSame);
    meanwhile();
    link.receive(values, tile, Receivers::kGetTheSame);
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

template <Alignment kAlignment>
MDTRT_INLINE void run_two_shot(const PiecesParams& p) {
  const uint32_t tile_lines = p.route.members * p.route.lines_per_rank;
  const uint32_t stride = gridDim.x * block_warps() * tile_lines;
  Link<AnyGroupShape> link(p.route);
  wait_for_previous_kernel();
  link.open();
  for (uint64_t line = warp_in_grid() * tile_lines; line * LINE_BYTES < p.bytes; line += stride) {
    const Tile<kAlignment> tile(line, tile_lines, p.bytes);
    Slots values;
    tile.template load_lines<SLOTS>(p.input.address, values);
    TwoShot<AnyGroupShape>::all_reduce(
        link, values, tile.lane_lines(), 0, [&] { combine_members(values, p); },
        [&] {
          Tile<kAlignment>(line + stride, tile_lines, p.bytes).prefetch_lines(p.input.address);
        });
#pragma unroll
    for (uint32_t i = 0; i < SLOTS; ++i) tile.store(p.output.address, i, values[i]);
  }
  link.close();
}

}  // namespace mdtrt
