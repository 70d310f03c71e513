// All-reduce in two link hops: each member combines its share of a tile's lines, then pushes
// the rounded result to the others. Warps run through their tiles at their own pace, so the two
// steps of different tiles overlap with no barrier.
//
// A broadcast is the same with one sender, and a reduction to a root with one receiver. Either way
// the root's link carries less than two copies of the tensor.
#pragma once

#include "link.cuh"
#include "reduce.cuh"
#include "tensor.cuh"

namespace mdtrt {

// A norm's usual path only just fits into Hopper's instruction cache, of about 32 KiB. So the steps
// are turns of a loop, and receive with the same instructions. In a *compact* kernel they also send
// with the same, though the second step could do with fewer.
template <class Members, bool kIsCompact = false>
struct TwoShot {
  using GroupShape = Members;
  static constexpr bool kIsOneShot = false;
  // A tile is `lines_per_rank` lines for each member.
  static constexpr uint32_t kTileLines = GroupShape::kSlots;

  // As OneShot::all_reduce, from the members with the slots `senders` to those with `receivers`.
  template <class CombineSlots, class Meanwhile>
  static MDTRT_INLINE void all_reduce(Link<GroupShape>& link, Slots& values, uint32_t lines,
                                      CombineSlots combine, Meanwhile meanwhile,
                                      uint32_t senders = ~0u, uint32_t receivers = ~0u) {
    const Route& route = link.route();
    const uint32_t lines_per_rank = GroupShape::lines_per_rank(route),
                   first_own = route.position * lines_per_rank;
    const uint32_t own_share =
        (lines >> first_own & low_bits(lines_per_rank)) * GroupShape::first_slots(route);
    const auto if_among = [&](uint32_t members) {
      return members == ~0u || has(members, first_own) ? lines : 0;
    };
    uint32_t sent = if_among(senders), due = own_share & senders;
    if (!kIsCompact) link.send(values, sent, Receivers::kGetTheirOwn);
#pragma unroll 1
    for (uint32_t is_second = pinned(0u);; is_second = pinned(1u)) {
      const Receivers get = is_second ? Receivers::kGetTheSame : Receivers::kGetTheirOwn;
      if (kIsCompact) {
        link.send(values, sent, get);
        if (is_second) meanwhile();
      }
      link.receive(values, due, get);
      if (is_second) break;
      combine();
      sent = own_share & receivers, due = if_among(receivers);
      if (!kIsCompact) {
        link.template send<GroupShape::kLinesPerRank>(values, sent, Receivers::kGetTheSame);
        meanwhile();
      }
    }
  }
};

template <class GroupShape, bool kIsAligned>
MDTRT_INLINE void run_two_shot(const PiecesParams& p) {
  const Route& route = p.route;
  const uint32_t lines_per_rank = GroupShape::lines_per_rank(route);
  const uint32_t tile_lines = GroupShape::members(route) * lines_per_rank;
  const uint32_t stride = gridDim.x * block_warps() * tile_lines;
  const bool is_broadcast = p.combine == Combine::Keep;
  const bool sends = has(p.senders, route.position * lines_per_rank);
  const bool receives = has(p.receivers, route.position * lines_per_rank);
  const auto tile_at = [&](uint64_t line) { return Tile<kIsAligned>(line, tile_lines, p.bytes); };
  uint64_t line = warp_in_grid() * tile_lines;
  Link<GroupShape> link(route);
  link.prefetch_phases();
  if (sends) tile_at(line).prefetch_lines(p.input.address);
  wait_for_previous_kernel();
  link.open();
  link.announce();

  for (; line * LINE_BYTES < p.bytes; line += stride) {
    const Tile<kIsAligned> tile = tile_at(line);
    const uint32_t lines = low_bits(tile.lane_lines());
    Slots values = {};
    const auto load = [&] {
#pragma unroll
      for (uint32_t i = 0; i < GroupShape::kSlots; ++i) values[i] = tile.load(p.input.address, i);
    };
    if (sends) load();
    const auto combine = [&] {
      if (!is_broadcast) return combine_members<GroupShape>(values, p);
      take_member<GroupShape>(values, p.senders, route);
    };
    const auto meanwhile = [&] {
      if (sends) tile_at(line + stride).prefetch_lines(p.input.address);
      if (is_broadcast && sends && !link.failed()) load();
    };
    // A broadcast's root needs no share back, since it reads the tile again.
    TwoShot<GroupShape>::all_reduce(link, values, lines, combine, meanwhile, p.senders,
                                    is_broadcast ? p.receivers & ~p.senders : p.receivers);
    if (!receives && !link.failed()) {
#pragma unroll
      for (Vector& value : values) value = {};
    }
#pragma unroll
    for (uint32_t i = 0; i < GroupShape::kSlots; ++i) tile.store(p.output.address, i, values[i]);
  }
  link.close();
}

}  // namespace mdtrt
