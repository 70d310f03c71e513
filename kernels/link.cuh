// The one way in which kernels talk: an all-to-all between the registers of one warp on each
// member.
//
// Warp w of a member talks only to warp w of the others, through its own mailbox on each of them.
// In a *step* it pushes up to SLOTS *lines* (one vector per lane), then polls its own mailbox for
// the others' lines. Steps use the mailbox's two halves in turn.
//
// Every 64-bit word says by itself whether it is new: its lowest bit is a *phase bit* that flips
// each time that mailbox slot is written. The bits that the phase bits displace travel in a *line
// header* beside the line, with phase bits of its own, along with the call's header hash. So every
// bit pattern can be sent, nothing is ever cleared, there is no counter to wrap, and no word's
// arrival says anything about another's, which is why no fence is needed. A lane that lies beyond
// the end of a short line sends nothing, so each lane keeps its own phase bits.
//
// A step sends every member at least a line header, even with no line. Receiving it proves that the
// member has finished reading the step before, so the next step may overwrite that half. It also
// shows a mismatch before any data is used, at a mailbox slot that depends on neither size nor
// algorithm: warp 0's first line header.
//
// Mailboxes in host memory are as near to one member as to another. So there a line that all get
// alike is a *common line*: written once, to the sender's own slot in its own mailbox, and
// read from there by all. Its line headers travel as any others.
#pragma once

#include "fault.cuh"
#include "group_shape.cuh"
#include "tensor.cuh"

namespace mdtrt {

// What the members get from one sender in a step. Only the route says whether to make use of that.
enum class Receivers { kGetTheirOwn, kGetTheSame };

// All lanes of a warp call each method together, each with the slots in which it has bytes. Lane
// i < SLOTS looks after slot i's line header.
template <class GroupShape>
class Link {
 public:
  MDTRT_INLINE explicit Link(const Route& route)
      : route_(route),
        warp_(warp_in_grid()),
        mailbox_slot_(route.mailbox_slot[lane_id() % SLOTS]),
        line_header_out_(route.line_header_out[lane_id() % SLOTS]) {}

  MDTRT_INLINE const Route& route() const { return route_; }
  MDTRT_INLINE bool failed() const { return fault_ != 0; }

  // Only starts its loads: the first send looks at them, after the caller has started its own.
  MDTRT_INLINE void open() {
    if (is_alone()) return;
    if (lane_id() < SLOTS)
      line_header_phases_ = atomicExch(&saved_phases(LANES + mailbox_slot_), kInUse);
    line_phases_ = atomicExch(&saved_phases(lane_id()), kLinesInUse);
    if (writes_once()) common_phases_ = saved_phases(LANES + SLOTS + lane_id());
    health_ = system_load(health_of(route_));
    if ((warp_ | lane_id() | route_.is_counted) == 0) {
      increment(route_.counters + offsetof(Counters, calls));
    }
  }

  MDTRT_INLINE void close() {
    write_token(route_.token);
    if (is_alone()) return;
    saved_phases(lane_id()) = line_phases_;
    if (lane_id() < SLOTS) saved_phases(LANES + mailbox_slot_) = line_header_phases_;
    if (writes_once()) saved_phases(LANES + SLOTS + lane_id()) = common_phases_;
    if (failed()) report(route_, fault_);
  }

  // Starts a step: pushes the remote ones among `slots`. Slot i holds the same as slot i %
  // kDistinct.
  template <uint32_t kDistinct = SLOTS>
  MDTRT_INLINE void send(const Slots& values, uint32_t slots, Receivers receivers) {
    const bool is_refused =
        (line_header_phases_ & kInUse) | (line_phases_ == kLinesInUse) | health_;
    if (ballot(is_refused && !failed())) fail(claim(route_, FAULT_IN_USE));
    uint32_t lines = slots & remote_slots_;
    const bool labelled = flip_line_header(lines, kLineHeaderOut);
    const uint32_t half = current_half();
    const bool is_common = is_written_once(receivers);
    // Common lines go to this member's own slots instead.
    if (is_common && lines) lines ^= slots;
    const uint32_t line_phases = flip_lines(lines, is_common, kLinesOutAt, half);
    const uint32_t at = line_offset(half);

    // Twice if the route has last slots. Unrolled, that would slow the calls that have none.
    const uint32_t last_slots = GroupShape::kIsFixed ? 0 : route_.last_slots;
#pragma unroll 1
    for (uint32_t due = ~last_slots;; due = last_slots) {
#pragma unroll
      for (uint32_t i = 0; i < GroupShape::kSlots; ++i) {
        const uint32_t phase = line_phases >> i;
        system_store(route_.line_out[i] + at, with_low_bits(values[i % kDistinct], phase, phase),
                     has(lines & due, i));
      }
      if (!last_slots || due == last_slots) break;
    }

    Vector line_header{0, route_.header_hash[0], 0, route_.header_hash[1]};
#pragma unroll
    for (uint32_t i = 0; i < GroupShape::kSlots && i < kDistinct; ++i) {
      const uint32_t first = ballot(values[i].x & 1), second = ballot(values[i].z & 1);
      if (i == 0 || lane_id() % kDistinct == i) line_header.x = first, line_header.z = second;
    }
    if (line_header_phases_ & kLineHeaderOut) line_header.y |= 1, line_header.w |= 1;
    system_store(line_header_out_ + line_header_offset(half), line_header, labelled);
  }

  // Ends the step: replaces the remote ones among `slots`. After a fault, poisons all slots.
  MDTRT_INLINE void receive(Slots& values, uint32_t slots, Receivers receivers) {
    if (!is_alone()) poll(values, slots & remote_slots_, is_written_once(receivers));
    // Not before now: until this block's peers are known to run, the next kernel could take the
    // room that they, or another channel's blocks, need.
    let_next_kernel_start();
    if (failed()) {
#pragma unroll
      for (uint32_t i = 0; i < GroupShape::kSlots; ++i) values[i] = splat(route_.poison);
    }
  }

 private:
  // A lane's line phase bits: two bytes for the half in use, with a bit for each mailbox slot, and
  // two for the other half. All ones is free as a mark, since those of a member's own mailbox slots
  // stay 0.
  static constexpr uint32_t kLinesOutAt = 0, kLinesInAt = SLOTS, kLinesInUse = ~0u;
  // Its phase bits for common lines are a byte for each half, in order, with a bit for each mailbox
  // slot. A slot's line header phase bits: two for the half in use, two for the other half, and two
  // flags.
  static constexpr uint32_t kLineHeaderOut = 1, kLineHeaderIn = 2, kSecondHalf = 0x10,
                            kInUse = 0x20;

  MDTRT_INLINE void poll(Slots& values, uint32_t lines, bool is_common) {
    const bool labelled = flip_line_header(lines, kLineHeaderIn);
    const uint32_t line_header_phase = (line_header_phases_ & kLineHeaderIn) != 0;
    const uint32_t half = current_half();
    const uint32_t line_phases = flip_lines(lines, is_common, kLinesInAt, half);
    const uint32_t at = line_offset(half);
    const uint64_t line_header_in =
        route_.mailboxes + line_header_offset(half) + mailbox_slot_ * LINE_HEADER_BYTES;

    Vector line_header;
    uint32_t lines_missing = lines, line_headers_missing = kAllLanes;
    bool lines_due = route_.eager_polls;
    Wait wait;
    for (uint32_t polls = 1;; ++polls) {
      // Over PCIe, every read takes room from the writes.
      if (GroupShape::kIsFixed || line_headers_missing)
        line_header = system_load_vector(line_header_in);
      if (lines_due) lines_missing = read_lines(values, is_common, at, lines_missing, line_phases);
      const bool line_header_missing =
          labelled &&
          ((line_header.y ^ line_header_phase) | (line_header.w ^ line_header_phase)) & 1;
      const bool foreign =
          ((line_header.y ^ route_.header_hash[0]) | (line_header.w ^ route_.header_hash[1])) > 1;
      if (!ballot(line_header_missing | (labelled & foreign) | (lines_missing != 0))) break;

      line_headers_missing = ballot(line_header_missing);
      const uint32_t mismatched = ballot(labelled && !line_header_missing && foreign);
      if (mismatched || polls % kPollsPerInspection == 0) {
        const uint32_t late_lines = __reduce_or_sync(kAllLanes, lines_due ? lines_missing : 0);
        wait = inspect(route_, wait, line_headers_missing | late_lines, mismatched);
        if (ballot(wait.fault)) {
          fail(wait.fault);
          break;
        }
      }
      lines_due = !line_headers_missing || polls < route_.eager_polls;
    }

    const uint32_t beyond_end = in_any_lane(lines) & ~lines;
#pragma unroll
    for (uint32_t i = 0; i < GroupShape::kSlots; ++i) {
      const uint32_t first = __shfl_sync(kAllLanes, line_header.x, i) >> lane_id();
      const uint32_t second = __shfl_sync(kAllLanes, line_header.z, i) >> lane_id();
      if (has(lines, i)) values[i] = with_low_bits(values[i], first, second);
      if (has(beyond_end, i)) values[i] = {};
    }
    line_phases_ = line_phases_ << 16 | line_phases_ >> 16;
    line_header_phases_ = (line_header_phases_ & 3) << 2 | (line_header_phases_ >> 2 & 3) |
                          (~line_header_phases_ & kSecondHalf);
  }

  // Reads this lane's vector of each of `slots`, and returns those that are not new yet.
  MDTRT_INLINE uint32_t read_lines(Slots& values, bool is_common, uint32_t at, uint32_t slots,
                                   uint32_t line_phases) const {
    const auto read_each = [&](auto address_of) {
#pragma unroll
      for (uint32_t i = 0; i < GroupShape::kSlots; ++i) {
        if (has(slots, i)) values[i] = system_load_vector(address_of(i));
      }
    };
    if (is_common) {
      read_each([&](uint32_t i) { return route_.common_in[i] + at; });
    } else {
      const uint64_t lines_in = route_.mailboxes + at;
      read_each(
          [&](uint32_t i) { return lines_in + GroupShape::mailbox_slot(route_, i) * LINE_BYTES; });
    }
    uint32_t first = 0, second = 0;
#pragma unroll
    for (uint32_t i = 0; i < GroupShape::kSlots; ++i) {
      first = __funnelshift_r(first, values[i].x, 1);
      second = __funnelshift_r(second, values[i].z, 1);
    }
    constexpr uint32_t kUnused = 32 - GroupShape::kSlots;
    return slots & ((first >> kUnused ^ line_phases) | (second >> kUnused ^ line_phases));
  }

  // Later steps then send nothing and wait for nothing.
  MDTRT_INLINE void fail(Fault fault) { fault_ = fault, remote_slots_ = 0; }

  MDTRT_INLINE bool is_alone() const { return GroupShape::members(route_) == 1; }

  MDTRT_INLINE bool writes_once() const { return !GroupShape::kIsFixed && route_.writes_once; }

  MDTRT_INLINE bool is_written_once(Receivers receivers) const {
    return receivers == Receivers::kGetTheSame && writes_once();
  }

  // The first lane has bytes in every line. Fixed group shapes have no short lines.
  static MDTRT_INLINE uint32_t in_any_lane(uint32_t lines) {
    return GroupShape::kIsFixed ? lines : __shfl_sync(kAllLanes, lines, 0);
  }

  // Returns whether a line header travels in this lane's slot, and if so flips its `phase`.
  MDTRT_INLINE bool flip_line_header(uint32_t lines, uint32_t phase) {
    const uint32_t line_headers =
        in_any_lane(lines) | (GroupShape::first_slots(route_) & remote_slots_);
    if (has(line_headers, lane_id())) line_header_phases_ ^= phase;
    return has(line_headers, lane_id());
  }

  // Flips the phase bits of `lines`, and returns all slots' phase bits. Unless they are common,
  // `at` says whether they are sent or received.
  MDTRT_INLINE uint32_t flip_lines(uint32_t lines, bool is_common, uint32_t at, uint32_t half) {
    // Then each slot's mailbox slot is its number.
    if (GroupShape::kIsFixed && GroupShape::kSlots == SLOTS)
      return (line_phases_ ^= lines << at) >> at;
    uint32_t phases = is_common ? common_phases_ : line_phases_;
    if (is_common) at = half * SLOTS;
    uint32_t by_slot = 0;
#pragma unroll
    for (uint32_t i = 0; i < GroupShape::kSlots; ++i) {
      const uint32_t bit = 1u << at << GroupShape::mailbox_slot(route_, i);
      if (has(lines, i)) phases ^= bit;
      if (phases & bit) by_slot |= 1u << i;
    }
    if (is_common) common_phases_ = phases;
    if (!is_common) line_phases_ = phases;
    return by_slot;
  }

  static MDTRT_INLINE Vector with_low_bits(Vector value, uint32_t first, uint32_t second) {
    return {(value.x & ~1u) | (first & 1), value.y, (value.z & ~1u) | (second & 1), value.w};
  }

  MDTRT_INLINE uint32_t current_half() const {
    return ballot(line_header_phases_ & kSecondHalf) & 1;
  }

  MDTRT_INLINE uint32_t line_offset(uint32_t half) const {
    return warp_ * MAILBOX_BYTES + half * SLOTS * LINE_BYTES + lane_id() * VECTOR_BYTES;
  }

  MDTRT_INLINE uint32_t line_header_offset(uint32_t half) const {
    return warp_ * MAILBOX_BYTES + LINE_HEADERS_AT + half * SLOTS * LINE_HEADER_BYTES;
  }

  MDTRT_INLINE uint32_t& saved_phases(uint32_t word) const {
    return global<uint32_t>(route_.phases + (warp_ * PHASE_WORDS + word) * sizeof(uint32_t));
  }

  const Route& route_;
  const uint32_t warp_;
  const uint32_t mailbox_slot_;
  const uint64_t line_header_out_;
  uint32_t remote_slots_ = route_.remote_slots;
  uint32_t line_phases_ = 0;
  uint32_t line_header_phases_ = 0;
  uint32_t common_phases_ = 0;
  uint32_t health_ = HEALTHY;
  Fault fault_ = 0;
};

}  // namespace mdtrt
