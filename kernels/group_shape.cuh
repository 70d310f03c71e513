// How a call's slots divide among members: read from the route, or fixed when a kernel is compiled.
//
// A warp runs a small call's few hundred instructions one after another, so their number is much of
// the latency. The common groups get kernels with no work for slots and cases that they lack.
#pragma once

#include "ptx.cuh"

namespace mdtrt {

struct AnyGroupShape {
  static constexpr bool kIsFixed = false;
  // The most slots in use, and the most for one member.
  static constexpr uint32_t kSlots = SLOTS, kLinesPerRank = SLOTS / 2;

  static MDTRT_INLINE uint32_t members(const Route& route) { return route.members; }
  static MDTRT_INLINE uint32_t lines_per_rank(const Route& route) { return route.lines_per_rank; }
  static MDTRT_INLINE uint32_t first_slots(const Route& route) { return route.first_slots; }
  static MDTRT_INLINE uint32_t member_shift(const Route& route) { return route.member_shift; }
  static MDTRT_INLINE uint32_t mailbox_slot(const Route& route, uint32_t slot) {
    return route.mailbox_slot[slot];
  }
  // The other way round. An idle mailbox slot gets a slot that is not in use.
  static MDTRT_INLINE uint32_t slot(const Route& route, uint32_t mailbox_slot) {
    uint32_t slot = SLOTS;
#pragma unroll
    for (uint32_t i = 0; i < SLOTS; ++i) slot = route.mailbox_slot[i] == mailbox_slot ? i : slot;
    return slot;
  }
  // Where warp 0 writes the line of `slot` in the first half, less this member's first mailbox
  // slot.
  static MDTRT_INLINE uint64_t line_out(const Route& route, uint32_t slot) {
    return route.line_out[slot];
  }
};

// For a group in ascending order, whose size is a power of two.
template <uint32_t kMembers, uint32_t kSlotsEach>
struct FixedGroupShape {
  static constexpr bool kIsFixed = true;
  static constexpr uint32_t kSlots = kMembers * kSlotsEach, kLinesPerRank = kSlotsEach;
  static constexpr uint32_t kMailboxSlotsEach = SLOTS / kMembers;

  static MDTRT_INLINE uint32_t members(const Route&) { return kMembers; }
  static MDTRT_INLINE uint32_t lines_per_rank(const Route&) { return kLinesPerRank; }
  static MDTRT_INLINE uint32_t first_slots(const Route&) {
    return low_bits(kSlots) / low_bits(kLinesPerRank);
  }
  static MDTRT_INLINE uint32_t member_shift(const Route&) { return kMailboxSlotsEach / 2; }
  static MDTRT_INLINE uint32_t mailbox_slot(const Route&, uint32_t slot) {
    return slot / kLinesPerRank * kMailboxSlotsEach + slot % kLinesPerRank;
  }
  static MDTRT_INLINE uint32_t slot(const Route&, uint32_t mailbox_slot) {
    const uint32_t nth = mailbox_slot % kMailboxSlotsEach;
    return nth < kLinesPerRank ? mailbox_slot / kMailboxSlotsEach * kLinesPerRank + nth : SLOTS;
  }
  static MDTRT_INLINE uint64_t line_out(const Route& route, uint32_t slot) {
    return route.line_out[slot - slot % kLinesPerRank] + slot % kLinesPerRank * LINE_BYTES;
  }
};

}  // namespace mdtrt
