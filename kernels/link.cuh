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
// i < SLOTS looks after the line header of mailbox slot i.
template <class GroupShape>
class Link {
 public:
  MDTRT_INLINE explicit Link(const Route& route) : Link(route, route.stays_in_cache) {}

  MDTRT_INLINE Link(const Route& route, bool stays_in_cache)
      : route_(route),
        stays_in_cache_(stays_in_cache),
        warp_(warp_in_grid()),
        slot_(lane_id() < SLOTS ? GroupShape::slot(route, lane_id()) : SLOTS) {
    const uint32_t mailbox_slot = lane_id() % SLOTS,
                   nth = mailbox_slot & low_bits(GroupShape::member_shift(route));
    // The same either way, where a line header travels. Each has the fewer instructions.
    const uint32_t members_first_slot =
        GroupShape::kIsFixed ? GroupShape::slot(route, mailbox_slot - nth) : (slot_ - nth) % SLOTS;
    line_header_out_ =
        route.line_out[members_first_slot] + (first_own_slot() + nth) * LINE_HEADER_BYTES;
  }

  MDTRT_INLINE const Route& route() const { return route_; }
  MDTRT_INLINE bool failed() const { return !well_; }

  // A GEMM since the last call may have pushed the phase bits out of the cache.
  MDTRT_INLINE void prefetch_phases() const {
    if (!is_alone()) prefetch(saved_phases());
  }

  // Only starts its loads: the first send looks at them.
  MDTRT_INLINE void open() {
    if (is_alone()) return;
    const uint64_t phases = exchange(saved_phases(), ~0ull, policy());
    line_phases_ = phases, line_header_phases_ = phases >> 32;
    if (writes_once()) common_phases_ = saved_common_phases();
    health_ = system_load(health_of(route_));
  }

  // Once in a kernel, before its first wait: counts the call, and writes its token.
  MDTRT_INLINE void announce() const {
    // The lane in the address keeps ptxas from adding code that merges the lanes' atomics.
    increment(route_.counters + offsetof(Counters, calls) + lane_ * sizeof(uint64_t),
              (warp_ | lane_ | route_.is_counted) == 0 && !is_alone());
    // It is one int32 of 0, at any alignment.
    if ((route_.token != 0) & (warp_ == 0) & (lane_ < sizeof(int32_t)))
      global<uint8_t>(route_.token + lane_) = 0;
  }

  // After the last step, if no step has failed.
  MDTRT_INLINE void release() const {
    if (!is_alone()) store_global(saved_phases(), line_phases_, line_header_phases_, policy());
    if (writes_once()) saved_common_phases() = common_phases_;
  }

  // After the last step in any case. Reports the link's fault, or else `other`.
  MDTRT_INLINE void close(Fault other = 0) const {
    release();
    if (__builtin_expect(fault_ | other, 0)) report(route_, fault_ ? fault_ : other);
  }

  // Starts a step: pushes the remote ones among `slots`. Slot i holds the same as
  // slot i % kDistinct.
  template <uint32_t kDistinct = SLOTS>
  MDTRT_INLINE void send(const Slots& values, uint32_t slots, Receivers receivers) {
    Vector line_header;
#pragma unroll
    for (uint32_t i = 0; i < GroupShape::kSlots && i < kDistinct; ++i) {
      const uint32_t first = ballot_of_low_bits(values[i].x),
                     second = ballot_of_low_bits(values[i].z);
      if (i == 0 || slot_ % kDistinct == i) line_header.x = first, line_header.z = second;
    }

    well_ = pinned(any((line_header_phases_ & kInUse) | health_) ? 0 : well_);
    uint32_t lines = slots & route_.remote_slots;
    const uint32_t line_headers = flip_line_headers(lines, kLineHeaderOut);
    const bool is_common = is_written_once(receivers);
    // Common lines go to this member's own slots instead.
    if (is_common && lines) lines ^= slots;
    const uint32_t line_phases = flip_lines(lines, is_common, kLinesOutAt);
    const uint32_t at = line_offset() + first_own_slot() * LINE_BYTES;

    // Twice if the route has last slots. Unrolled, that would slow the calls that have none.
    const uint32_t last_slots = GroupShape::kIsFixed ? 0 : route_.last_slots;
#pragma unroll 1
    for (uint32_t due = ~last_slots;; due = last_slots) {
      const uint32_t now = pinned(lines & due & well_);
#pragma unroll
      for (uint32_t i = 0; i < GroupShape::kSlots; ++i) {
        const uint32_t phase = line_phases >> phase_bit(i);
        system_store(GroupShape::line_out(route_, i) + at,
                     with_low_bits(values[i % kDistinct], phase, phase), now & 1u << i);
      }
      if (!last_slots || due == last_slots) break;
    }

    const uint32_t phase = line_header_phases_ & kLineHeaderOut;
    line_header.y = route_.header_hash[0] | phase, line_header.w = route_.header_hash[1] | phase;
    system_store(line_header_out_ + line_header_offset(), line_header,
                 line_headers & well_ & 1u << slot_);
  }

  // Ends the step: replaces the remote ones among `slots`. After a fault, poisons all slots.
  MDTRT_INLINE void receive(Slots& values, uint32_t slots, Receivers receivers) {
    if (is_alone()) return let_next_kernel_start();
    Step step = expect(slots, receivers);
    wait(values, step);
  }

 protected:
  // What a step waits for.
  struct Step {
    uint32_t lines;
    bool is_common;
    // The lines' phase bits, each at its `phase_bit`.
    uint32_t line_phases;
    // All ones if a line header is due in this lane, and what its words `y` and `w` must be.
    uint32_t labelled, expected[2];
    uint32_t line_offset;
    uint64_t lines_in, line_header_in;
    Vector line_header;
  };

  MDTRT_INLINE Step expect(uint32_t slots, Receivers receivers) {
    Step step{pinned(slots & route_.remote_slots), is_written_once(receivers)};
    step.labelled = pinned(has(flip_line_headers(step.lines, kLineHeaderIn), slot_) ? ~0u : 0u);
    const uint32_t phase = line_header_phases_ / kLineHeaderIn & 1;
    step.expected[0] = route_.header_hash[0] | phase,
    step.expected[1] = route_.header_hash[1] | phase;
    step.line_phases = flip_lines(step.lines, step.is_common, kLinesInAt);
    step.line_offset = line_offset();
    step.lines_in = pinned(route_.mailboxes + step.line_offset);
    step.line_header_in =
        route_.mailboxes + (line_header_offset() + lane_ % SLOTS * LINE_HEADER_BYTES);
    switch_halves();
    return step;
  }

  // Once all has arrived, puts back the bits that the phase bits displaced.
  template <class WasReceived>
  MDTRT_INLINE void accept(Slots& values, Vector line_header, WasReceived was_received) const {
    // Not before now: until this block's peers are known to run, the next kernel could take the
    // room that they, or another channel's blocks, need.
    let_next_kernel_start();
#pragma unroll
    for (uint32_t i = 0; i < GroupShape::kSlots; ++i) {
      const uint32_t lane = GroupShape::mailbox_slot(route_, i);
      const uint32_t first = __shfl_sync(kAllLanes, line_header.x, lane) >> lane_;
      const uint32_t second = __shfl_sync(kAllLanes, line_header.z, lane) >> lane_;
      if (was_received(i)) values[i] = with_low_bits(values[i], first, second);
    }
  }

  // Waits as long as the deadline allows, and then accepts or poisons.
  MDTRT_INLINE void wait(Slots& values, Step& step) {
    if (__builtin_expect(well_ && arrives(values, step), 1)) {
      return accept(values, step.line_header, [&](uint32_t i) { return has(step.lines, i); });
    }
    if (!fault_) fault_ = claim(route_, FAULT_IN_USE);
    well_ = 0;
#pragma unroll
    for (uint32_t i = 0; i < GroupShape::kSlots; ++i) values[i] = splat(route_.poison);
  }

  // A lane's line phase bits: two bytes for the half in use, with a bit for each mailbox slot, and
  // two for the other half. Those for common lines are a byte for each half, in order.
  static constexpr uint32_t kLinesOutAt = 0, kLinesInAt = SLOTS;
  // Its line header's phase bits are two for the half in use, and two for the other half 16 bits
  // up. Beside them lie the offsets of the half in use, and the mark of a running kernel.
  static constexpr uint32_t kLineHeaderOut = 1, kLineHeaderIn = 2, kInUse = 1u << 31;
  static constexpr uint32_t kSecondLines = SLOTS * LINE_BYTES,
                            kSecondLineHeaders = SLOTS * LINE_HEADER_BYTES;

  // Bit 0 is set if this lane's line header is old, and any other if it is another call's.
  static MDTRT_INLINE uint32_t unexpected(const Step& step) {
    const Vector& found = step.line_header;
    return ((found.y ^ step.expected[0]) | (found.w ^ step.expected[1])) & step.labelled;
  }

  // Sets the fault if not.
  MDTRT_INLINE bool arrives(Slots& values, Step& step) {
    const uint32_t line_phases = by_slot(step.line_phases);
    uint32_t lines_missing = step.lines, line_headers_missing = kAllLanes;
    uint32_t lines_due = route_.eager_polls;
    Wait wait;
    for (uint32_t polls = 1;; ++polls) {
      // Over PCIe, every read takes room from the writes.
      if (GroupShape::kIsFixed || line_headers_missing)
        step.line_header = system_load_vector(step.line_header_in, policy());
      if (lines_due) lines_missing = read_lines(values, step, lines_missing, line_phases);
      const uint32_t wrong = unexpected(step);
      if (!any(wrong | lines_missing)) return true;

      line_headers_missing = ballot(wrong);
      if (__builtin_expect(polls % kPollsPerInspection == 0, 0)) {
        const uint32_t late_lines = __reduce_or_sync(kAllLanes, lines_due ? lines_missing : 0);
        wait = inspect(route_, wait, ballot((wrong | late_lines >> slot_) & 1),
                       ballot(wrong && !(wrong & 1)));
        fault_ = wait.fault;
        if (any(fault_)) return false;
      }
      lines_due = pinned(uint32_t{!line_headers_missing || polls < route_.eager_polls});
    }
  }

  // Reads this lane's vector of each of `slots`, and returns those that are not new yet.
  MDTRT_INLINE uint32_t read_lines(Slots& values, const Step& step, uint32_t slots,
                                   uint32_t line_phases) const {
    const auto read_each = [&](auto address_of) {
#pragma unroll
      for (uint32_t i = 0; i < GroupShape::kSlots; ++i) {
        if (has(slots, i)) values[i] = system_load_vector(address_of(i), policy());
      }
    };
    if (step.is_common) {
      read_each([&](uint32_t i) { return route_.common_in[i] + step.line_offset; });
    } else {
      read_each([&](uint32_t i) { return step.lines_in + phase_bit(i) * LINE_BYTES; });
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

  MDTRT_INLINE void switch_halves() {
    const auto swapped = [](uint32_t bits) { return bits << 16 | bits >> 16; };
    line_phases_ = swapped(line_phases_);
    line_header_phases_ =
        (swapped(line_header_phases_) & (kLineHeaderOut | kLineHeaderIn) * 0x10001) |
        (~line_header_phases_ & (kSecondLines | kSecondLineHeaders));
  }

  MDTRT_INLINE uint64_t policy() const { return cache_policy(stays_in_cache_); }

  MDTRT_INLINE bool is_alone() const { return GroupShape::members(route_) == 1; }

  MDTRT_INLINE bool writes_once() const { return !GroupShape::kIsFixed && route_.writes_once; }

  MDTRT_INLINE bool is_written_once(Receivers receivers) const {
    return receivers == Receivers::kGetTheSame && writes_once();
  }

  // Returns the slots in which a line header travels, and flips the `phase` of those.
  MDTRT_INLINE uint32_t flip_line_headers(uint32_t lines, uint32_t phase) {
    uint32_t line_headers = GroupShape::first_slots(route_) & route_.remote_slots;
    // The first lane has bytes in every line.
    if (GroupShape::kLinesPerRank > 1) line_headers |= __shfl_sync(kAllLanes, lines, 0);
    line_header_phases_ ^= has(line_headers, slot_) * phase;
    return line_headers;
  }

  // Flips the phase bits of `lines`, and returns all slots' phase bits, each at its `phase_bit`.
  // Unless they are common, `at` says whether they are sent or received.
  MDTRT_INLINE uint32_t flip_lines(uint32_t lines, bool is_common, uint32_t at) {
    uint32_t flipped = 0;
    if (GroupShape::kIsFixed && GroupShape::kSlots == SLOTS) {
      flipped = lines;
    } else {
#pragma unroll
      for (uint32_t i = 0; i < GroupShape::kSlots; ++i) flipped |= (lines >> i & 1) << phase_bit(i);
    }
    if (!is_common) return (line_phases_ ^= flipped << at) >> at;
    at = line_header_phases_ & kSecondLines ? SLOTS : 0;
    return (common_phases_ ^= flipped << at) >> at;
  }

  MDTRT_INLINE uint32_t phase_bit(uint32_t slot) const {
    return GroupShape::mailbox_slot(route_, slot);
  }

  MDTRT_INLINE uint32_t by_slot(uint32_t phases) const {
    if (GroupShape::kIsFixed && GroupShape::kSlots == SLOTS) return phases;
    uint32_t bits = 0;
#pragma unroll
    for (uint32_t i = 0; i < GroupShape::kSlots; ++i) bits |= (phases >> phase_bit(i) & 1) << i;
    return bits;
  }

  static MDTRT_INLINE Vector with_low_bits(Vector value, uint32_t first, uint32_t second) {
    return {with_low_bit(value.x, first), value.y, with_low_bit(value.z, second), value.w};
  }

  MDTRT_INLINE uint32_t first_own_slot() const {
    return route_.index << GroupShape::member_shift(route_);
  }

  MDTRT_INLINE uint32_t line_offset() const {
    return warp_ * MAILBOX_BYTES + lane_id() * VECTOR_BYTES + (line_header_phases_ & kSecondLines);
  }

  MDTRT_INLINE uint32_t line_header_offset() const {
    return warp_ * MAILBOX_BYTES + LINE_HEADERS_AT + (line_header_phases_ & kSecondLineHeaders);
  }

  MDTRT_INLINE uint64_t saved_phases() const {
    return route_.phases + (warp_ * PHASE_WORDS + 2 * lane_id()) * uint32_t{sizeof(uint32_t)};
  }

  MDTRT_INLINE uint32_t& saved_common_phases() const {
    return global<uint32_t>(route_.phases +
                            (warp_ * PHASE_WORDS + 2 * LANES + lane_id()) * sizeof(uint32_t));
  }

  const Route& route_;
  const bool stays_in_cache_;
  const uint32_t lane_ = pinned(lane_id());
  const uint32_t warp_;
  // That of this lane's line header, or one that is not in use.
  const uint32_t slot_;
  uint64_t line_header_out_;
  uint32_t line_phases_ = 0;
  uint32_t line_header_phases_ = 0;
  uint32_t common_phases_ = 0;
  uint32_t health_ = HEALTHY;
  // All ones, until a fault: later steps then send nothing and wait for nothing. This and other
  // flags that live long are words, since ptxas has seven predicates and fails to spill some.
  uint32_t well_ = ~0u;
  Fault fault_ = 0;
};

}  // namespace mdtrt
