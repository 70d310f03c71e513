// Every collective that is one push of pieces: slots are read from the input, exchanged, perhaps
// combined, and written to the output. Which slots do what is the host's choice.
#pragma once

#include "link.cuh"
#include "reduce.cuh"
#include "tensor.cuh"

namespace mdtrt {

template <Alignment kAlignment>
MDTRT_INLINE void run_pieces(const PiecesParams& p) {
  constexpr bool kAligned = kAlignment != Alignment::kNone;
  const uint32_t lines_per_rank = p.route.lines_per_rank;
  const uint32_t lines_per_rank_bits = __ffs(lines_per_rank) - 1;
  const uint32_t stride = gridDim.x * block_warps() * lines_per_rank;
  const bool same_for_all = p.input.piece_stride == 0;
  Link<AnyGroupShape> link(p.route);
  wait_for_previous_kernel();
  link.open();

  // Warp 0 makes one step even with no data, to check the call's header hash.
  uint64_t line = warp_in_grid() * lines_per_rank;
  for (; line == 0 || line * LINE_BYTES < p.bytes; line += stride) {
    const Tile<kAlignment> tile(line, lines_per_rank, p.bytes);
    const uint32_t present = low_bits(tile.lane_lines()) * p.route.first_slots;
    const auto visit = [&](const Region& region, uint32_t slots, auto access) {
#pragma unroll
      for (uint32_t i = 0; i < SLOTS; ++i) {
        const uint32_t position = i >> lines_per_rank_bits, nth = i & (lines_per_rank - 1);
        if (!has(slots, i) || tile.left(nth) <= 0) continue;
        const uint64_t at = tile.offset(nth);
        access(i, tile.left(nth),
               kAlignment == Alignment::kNone ? cursor_at(region, position, at)
               : kAlignment == Alignment::kRuns
                   ? Cursor{address_in_runs(region, position, at)}
                   : Cursor{region.address + position * region.piece_stride + at});
      }
    };

    Slots values = {};
    const uint32_t read = same_for_all && p.sent_slots ? low_bits(lines_per_rank) : p.sent_slots;
    visit(p.input, read, [&](uint32_t i, int32_t left, Cursor from) {
      values[i] = kAligned ? load_once(from.address) : load_bytes(from, left);
    });
    if (same_for_all) repeat(values, lines_per_rank);

    // If they get their own, the route does not write once.
    link.send(values, p.sent_slots & present, Receivers::kGetTheSame);
    link.receive(values, p.received_slots & present, Receivers::kGetTheSame);
    if (!p.received_slots && !link.failed()) {
#pragma unroll
      for (Vector& value : values) value = {};
    } else if (p.combine != Combine::Keep) {
      combine_members(values, p);
    }

    visit(p.output, p.stored_slots, [&](uint32_t i, int32_t left, Cursor to) {
      if (kAligned) {
        global<Vector>(to.address) = values[i];
      } else {
        store_bytes(to, left, values[i]);
      }
    });
  }
  link.close();
}

}  // namespace mdtrt
