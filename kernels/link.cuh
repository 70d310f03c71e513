// The one way in which kernels talk: an all-to-all between the registers of one warp on each
// member.
//
// Warp w of a member talks only to warp w of the others, through its own mailbox on each of them.
// In a *step* it pushes up to SLOTS *lines* (one vector per lane), then polls its own mailbox for
// the others' lines. Steps use the mailbox's two halves in turn.
//
// Every 64-bit word says by itself whether it is new: its lowest bit is a *tag* that flips each
// time that place is written. The bits that the tags displace travel in a *label* beside the line,
// tagged in the same way, along with the call's signature. So every bit pattern can be sent,
// nothing is ever cleared, there is no counter to wrap, and no word's arrival says anything about
// another's, which is why no fence is needed. A lane that lies beyond the end of a short line sends
// nothing, so each lane keeps its own tags.
//
// A step sends every member at least a label, even with no line. Receiving it proves that the
// member has finished reading the step before, so the next step may overwrite that half. It also
// shows a mismatch before any data is used, at a place that depends on neither size nor algorithm:
// warp 0's first label.
//
// Mailboxes in host memory are as near to one member as to another. So there a line that all get
// alike is a *common line*: written once, to the sender's own place in its own mailbox, and read
// from there by all. Its labels travel as any others.
#pragma once

#include "fault.cuh"
#include "team.cuh"
#include "tensor.cuh"

namespace mdtrt {

// What the members get from one sender in a step. Only the route says whether to make use of that.
enum class Receivers { kGetTheirOwn, kGetTheSame };

// All lanes of a warp call each method together, each with the slots in which it has bytes. Lane
// i < SLOTS looks after slot i's label.
template <class Team>
class Link {
 public:
  MDTRT_INLINE explicit Link(const Route& route)
      : route_(route),
        warp_(warp_in_grid()),
        place_(route.place[lane_id() % SLOTS]),
        label_out_(route.label_out[lane_id() % SLOTS]) {}

  MDTRT_INLINE const Route& route() const { return route_; }
  MDTRT_INLINE bool failed() const { return fault_ != 0; }

  // Only starts its loads: the first send looks at them, after the caller has started its own.
  MDTRT_INLINE void open() {
    if (is_alone()) return;
    if (lane_id() < SLOTS) label_tags_ = atomicExch(&saved_tags(LANES + place_), kInUse);
    line_tags_ = atomicExch(&saved_tags(lane_id()), kLinesInUse);
    if (writes_once()) common_tags_ = saved_tags(LANES + SLOTS + lane_id());
    health_ = system_load(health_of(route_));
    if ((warp_ | lane_id() | route_.is_counted) == 0) {
      increment(route_.counters + offsetof(Counters, calls));
    }
  }

  MDTRT_INLINE void close() {
    write_token(route_.token);
    if (is_alone()) return;
    saved_tags(lane_id()) = line_tags_;
    if (lane_id() < SLOTS) saved_tags(LANES + place_) = label_tags_;
    if (writes_once()) saved_tags(LANES + SLOTS + lane_id()) = common_tags_;
    if (failed()) report(route_, fault_);
  }

  // Starts a step: pushes the remote ones among `slots`. Slot i holds the same as slot i %
  // kDistinct.
  template <uint32_t kDistinct = SLOTS>
  MDTRT_INLINE void send(const Slots& values, uint32_t slots, Receivers receivers) {
    const bool is_refused = (label_tags_ & kInUse) | (line_tags_ == kLinesInUse) | health_;
    if (ballot(is_refused && !failed())) fail(claim(route_, FAULT_IN_USE));
    uint32_t lines = slots & remote_slots_;
    const bool labelled = flip_label(lines, kLabelOut);
    const uint32_t half = current_half();
    const bool is_common = is_written_once(receivers);
    // Common lines go to this member's own slots instead.
    if (is_common && lines) lines ^= slots;
    const uint32_t line_tags = flip_lines(lines, is_common, kLinesOutAt, half);
    const uint32_t at = line_offset(half);

    // Twice if the route has last slots. Unrolled, that would slow the calls that have none.
    const uint32_t last_slots = Team::kIsFixed ? 0 : route_.last_slots;
#pragma unroll 1
    for (uint32_t due = ~last_slots;; due = last_slots) {
#pragma unroll
      for (uint32_t i = 0; i < Team::kSlots; ++i) {
        const uint32_t tag = line_tags >> i;
        system_store(route_.line_out[i] + at, with_low_bits(values[i % kDistinct], tag, tag),
                     has(lines & due, i));
      }
      if (!last_slots || due == last_slots) break;
    }

    Vector label{0, route_.signature[0], 0, route_.signature[1]};
#pragma unroll
    for (uint32_t i = 0; i < Team::kSlots && i < kDistinct; ++i) {
      const uint32_t first = ballot(values[i].x & 1), second = ballot(values[i].z & 1);
      if (i == 0 || lane_id() % kDistinct == i) label.x = first, label.z = second;
    }
    if (label_tags_ & kLabelOut) label.y |= 1, label.w |= 1;
    system_store(label_out_ + label_offset(half), label, labelled);
  }

  // Ends the step: replaces the remote ones among `slots`. After a fault, poisons all slots.
  MDTRT_INLINE void receive(Slots& values, uint32_t slots, Receivers receivers) {
    if (!is_alone()) poll(values, slots & remote_slots_, is_written_once(receivers));
    // Not before now: until this block's peers are known to run, the next kernel could take the
    // room that they, or another channel's blocks, need.
    let_next_kernel_start();
    if (failed()) {
#pragma unroll
      for (uint32_t i = 0; i < Team::kSlots; ++i) values[i] = splat(route_.poison);
    }
  }

 private:
  // A lane's line tags: two bytes for the half in use, with a bit for each place, and two for the
  // other half. All ones is free as a mark, since those of a member's own places stay 0.
  static constexpr uint32_t kLinesOutAt = 0, kLinesInAt = SLOTS, kLinesInUse = ~0u;
  // Its tags for common lines are a byte for each half, in order, with a bit for each place.
  // A slot's label tags: two for the half in use, two for the other half, and two flags.
  static constexpr uint32_t kLabelOut = 1, kLabelIn = 2, kSecondHalf = 0x10, kInUse = 0x20;

  MDTRT_INLINE void poll(Slots& values, uint32_t lines, bool is_common) {
    const bool labelled = flip_label(lines, kLabelIn);
    const uint32_t label_tag = (label_tags_ & kLabelIn) != 0;
    const uint32_t half = current_half();
    const uint32_t line_tags = flip_lines(lines, is_common, kLinesInAt, half);
    const uint32_t at = line_offset(half);
    const uint64_t label_in = route_.mailboxes + label_offset(half) + place_ * LABEL_BYTES;

    Vector label;
    uint32_t lines_missing = lines, labels_missing = kAllLanes;
    bool lines_due = route_.eager_polls;
    Wait wait;
    for (uint32_t polls = 1;; ++polls) {
      // Over PCIe, every read takes room from the writes.
      if (Team::kIsFixed || labels_missing) label = system_load_vector(label_in);
      if (lines_due) lines_missing = read_lines(values, is_common, at, lines_missing, line_tags);
      const bool label_missing = labelled && ((label.y ^ label_tag) | (label.w ^ label_tag)) & 1;
      const bool foreign = ((label.y ^ route_.signature[0]) | (label.w ^ route_.signature[1])) > 1;
      if (!ballot(label_missing | (labelled & foreign) | (lines_missing != 0))) break;

      labels_missing = ballot(label_missing);
      const uint32_t mismatched = ballot(labelled && !label_missing && foreign);
      if (mismatched || polls % kPollsPerInspection == 0) {
        const uint32_t late_lines = __reduce_or_sync(kAllLanes, lines_due ? lines_missing : 0);
        wait = inspect(route_, wait, labels_missing | late_lines, mismatched);
        if (ballot(wait.fault)) {
          fail(wait.fault);
          break;
        }
      }
      lines_due = !labels_missing || polls < route_.eager_polls;
    }

    const uint32_t beyond_end = in_any_lane(lines) & ~lines;
#pragma unroll
    for (uint32_t i = 0; i < Team::kSlots; ++i) {
      const uint32_t first = __shfl_sync(kAllLanes, label.x, i) >> lane_id();
      const uint32_t second = __shfl_sync(kAllLanes, label.z, i) >> lane_id();
      if (has(lines, i)) values[i] = with_low_bits(values[i], first, second);
      if (has(beyond_end, i)) values[i] = {};
    }
    line_tags_ = line_tags_ << 16 | line_tags_ >> 16;
    label_tags_ = (label_tags_ & 3) << 2 | (label_tags_ >> 2 & 3) | (~label_tags_ & kSecondHalf);
  }

  // Reads this lane's vector of each of `slots`, and returns those that are not new yet.
  MDTRT_INLINE uint32_t read_lines(Slots& values, bool is_common, uint32_t at, uint32_t slots,
                                   uint32_t line_tags) const {
    const auto read_each = [&](auto address_of) {
#pragma unroll
      for (uint32_t i = 0; i < Team::kSlots; ++i) {
        if (has(slots, i)) values[i] = system_load_vector(address_of(i));
      }
    };
    if (is_common) {
      read_each([&](uint32_t i) { return route_.common_in[i] + at; });
    } else {
      const uint64_t lines_in = route_.mailboxes + at;
      read_each([&](uint32_t i) { return lines_in + Team::place(route_, i) * LINE_BYTES; });
    }
    uint32_t first = 0, second = 0;
#pragma unroll
    for (uint32_t i = 0; i < Team::kSlots; ++i) {
      first = __funnelshift_r(first, values[i].x, 1);
      second = __funnelshift_r(second, values[i].z, 1);
    }
    constexpr uint32_t kUnused = 32 - Team::kSlots;
    return slots & ((first >> kUnused ^ line_tags) | (second >> kUnused ^ line_tags));
  }

  // Later steps then send nothing and wait for nothing.
  MDTRT_INLINE void fail(Fault fault) { fault_ = fault, remote_slots_ = 0; }

  MDTRT_INLINE bool is_alone() const { return Team::members(route_) == 1; }

  MDTRT_INLINE bool writes_once() const { return !Team::kIsFixed && route_.writes_once; }

  MDTRT_INLINE bool is_written_once(Receivers receivers) const {
    return receivers == Receivers::kGetTheSame && writes_once();
  }

  // The first lane has bytes in every line. Fixed teams have no short lines.
  static MDTRT_INLINE uint32_t in_any_lane(uint32_t lines) {
    return Team::kIsFixed ? lines : __shfl_sync(kAllLanes, lines, 0);
  }

  // Returns whether a label travels in this lane's slot, and if so flips its `tag`.
  MDTRT_INLINE bool flip_label(uint32_t lines, uint32_t tag) {
    const uint32_t labels = in_any_lane(lines) | (Team::first_slots(route_) & remote_slots_);
    if (has(labels, lane_id())) label_tags_ ^= tag;
    return has(labels, lane_id());
  }

  // Flips the tags of `lines`, and returns all slots' tags. Unless they are common, `at` says
  // whether they are sent or received.
  MDTRT_INLINE uint32_t flip_lines(uint32_t lines, bool is_common, uint32_t at, uint32_t half) {
    // Then each slot's place is its number.
    if (Team::kIsFixed && Team::kSlots == SLOTS) return (line_tags_ ^= lines << at) >> at;
    uint32_t tags = is_common ? common_tags_ : line_tags_;
    if (is_common) at = half * SLOTS;
    uint32_t by_slot = 0;
#pragma unroll
    for (uint32_t i = 0; i < Team::kSlots; ++i) {
      const uint32_t bit = 1u << at << Team::place(route_, i);
      if (has(lines, i)) tags ^= bit;
      if (tags & bit) by_slot |= 1u << i;
    }
    if (is_common) common_tags_ = tags;
    if (!is_common) line_tags_ = tags;
    return by_slot;
  }

  static MDTRT_INLINE Vector with_low_bits(Vector value, uint32_t first, uint32_t second) {
    return {(value.x & ~1u) | (first & 1), value.y, (value.z & ~1u) | (second & 1), value.w};
  }

  MDTRT_INLINE uint32_t current_half() const { return ballot(label_tags_ & kSecondHalf) & 1; }

  MDTRT_INLINE uint32_t line_offset(uint32_t half) const {
    return warp_ * MAILBOX_BYTES + half * SLOTS * LINE_BYTES + lane_id() * VECTOR_BYTES;
  }

  MDTRT_INLINE uint32_t label_offset(uint32_t half) const {
    return warp_ * MAILBOX_BYTES + LABELS_AT + half * SLOTS * LABEL_BYTES;
  }

  MDTRT_INLINE uint32_t& saved_tags(uint32_t word) const {
    return global<uint32_t>(route_.tags + (warp_ * TAG_WORDS + word) * sizeof(uint32_t));
  }

  const Route& route_;
  const uint32_t warp_;
  const uint32_t place_;
  const uint64_t label_out_;
  uint32_t remote_slots_ = route_.remote_slots;
  uint32_t line_tags_ = 0;
  uint32_t label_tags_ = 0;
  uint32_t common_tags_ = 0;
  uint32_t health_ = HEALTHY;
  Fault fault_ = 0;
};

}  // namespace mdtrt
