// Gives up on a wait, and tells the host why. Nothing here runs in a call that goes well.
#pragma once

#include <cstddef>

#include "ptx.cuh"

namespace mdtrt {

// 0, or a FAULT_* with the index of the member to blame above it. The same in all lanes.
using Fault = uint32_t;
constexpr uint32_t kMemberShift = 8;

// Not for the host: another warp has failed first, and reports.
constexpr Fault kFaultElsewhere = 0xff;

MDTRT_INLINE uint64_t health_of(const Route& route) {
  return route.counters + offsetof(Counters, health);
}

MDTRT_INLINE Fault blame(const Route& route, uint32_t code, uint32_t mailbox_slots) {
  return code | (__ffs(mailbox_slots) - 1) >> route.member_shift << kMemberShift;
}

// Stops every other warp and every later call. Only the first to do so keeps its fault.
MDTRT_INLINE Fault claim(const Route& route, Fault fault) {
  uint32_t before = FAILED;
  if (lane_id() == 0) before = atomicExch(&global<uint32_t>(health_of(route)), FAILED);
  before = __shfl_sync(kAllLanes, before, 0);
  if (before == REVOKED) return FAULT_REVOKED;
  return before == HEALTHY ? fault : kFaultElsewhere;
}

// What a wait remembers between inspections.
struct Wait {
  uint64_t since = ~0ull;
  uint32_t departed_slots = 0;
  Fault fault = 0;
};

// The clock and host memory are slow to read, so a wait is inspected about twice a millisecond.
constexpr uint32_t kPollsPerInspection = 1024;

// Decides whether to go on waiting for the `missing` mailbox slots. All lanes call it together.
MDTRT_INLINE Wait inspect(const Route& route, Wait wait, uint32_t missing, uint32_t mismatched) {
  const uint64_t now = now_ns();
  // The clock follows the host's time of day, which can step back.
  wait.since = min(wait.since, now);
  if (mismatched) {
    wait.fault = blame(route, FAULT_MISMATCH, mismatched);
  } else if (ballot(system_load(health_of(route)) != HEALTHY)) {
    wait.fault = kFaultElsewhere;
  } else if (missing & wait.departed_slots) {
    wait.fault = blame(route, FAULT_LEFT, missing & wait.departed_slots);
  } else if (missing && ballot(now - wait.since > route.timeout_ns)) {
    wait.fault = blame(route, FAULT_TIMEOUT, missing);
  } else {
    // Acted on only next time: a member may have sent its data just before it left.
    const uint32_t departed = system_load(route.status + offsetof(Status, departed));
    if (departed) __threadfence_system();
    wait.departed_slots = ballot(has(departed, lane_id() % SLOTS >> route.member_shift));
  }
  if (wait.fault) wait.fault = claim(route, wait.fault);
  return wait;
}

constexpr uint64_t kReportTimeoutNs = 1'000'000'000;

// The report may come from another stream's kernel. If this one ended first, the host could find
// poisoned outputs and no fault.
MDTRT_INLINE void wait_until_host_knows(const Route& route) {
  const uint64_t since = now_ns();
  while (system_load(route.status + offsetof(Status, fault)) == 0 &&
         system_load(route.status + offsetof(Status, departed)) != HOST_FAILED &&
         now_ns() - since < kReportTimeoutNs) {
    __nanosleep(100'000);
  }
}

// Where `member` leaves its header for the owner of `mailboxes`.
MDTRT_INLINE uint64_t fault_record(uint64_t mailboxes, uint32_t member) {
  return mailboxes - MAILBOXES_AT + member * FAULT_RECORD_BYTES;
}

// Run by every warp that failed; the one that claimed the fault writes. Members swap their headers
// here, so that an error can show both sides while a call that goes well sends only a hash.
// Unrolled, its loops would bloat every kernel.
__device__ __noinline__ void report(const Route& route, Fault fault) {
  constexpr uint32_t kVectors = HEADER_WORDS / 2;
  constexpr uint32_t kNaps = 1000;
  const uint32_t code = fault & low_bits(kMemberShift), blamed = fault >> kMemberShift;
  if (lane_id() != 0) return;
  if (fault == kFaultElsewhere) return wait_until_host_knows(route);

#pragma unroll 1
  for (uint32_t position = 0; position < route.members; ++position) {
    const uint64_t mailboxes = route.line_out[position * route.lines_per_rank];
#pragma unroll 1
    for (uint32_t i = 0; i < kVectors; ++i) {
      system_store(fault_record(mailboxes, route.index) + i * VECTOR_BYTES,
                   Vector{route.header[2 * i], 1, route.header[2 * i + 1], 1});
    }
  }

  bool has_theirs = code == FAULT_MISMATCH;
  const uint64_t since = now_ns();
#pragma unroll 1
  for (uint32_t i = 0; has_theirs && i < kVectors; ++i) {
    Vector words;
    do {
      words = system_load_vector(fault_record(route.mailboxes, blamed) + i * VECTOR_BYTES,
                                 cache_policy(false));
      has_theirs = words.y && words.w;
    } while (!has_theirs && now_ns() - since < kReportTimeoutNs);
    system_store(route.status + offsetof(Status, theirs) + 8 * i, words.x);
    system_store(route.status + offsetof(Status, theirs) + 8 * i + 4, words.z);
  }

#pragma unroll 1
  for (uint32_t i = 0; i < HEADER_WORDS; ++i) {
    system_store(route.status + offsetof(Status, mine) + 4 * i, route.header[i]);
  }
  // Warp 0 counts the call, and can start some microseconds after the warp that fails. No later
  // call of this stream is counted meanwhile.
#pragma unroll 1
  for (uint32_t naps = 0; naps < kNaps; ++naps) __nanosleep(1000);
  for (uint32_t at = 0; at < sizeof(uint64_t); at += 4) {
    system_store(route.status + offsetof(Status, call) + at,
                 system_load(route.counters + offsetof(Counters, calls) + at));
  }
  system_store(route.status + offsetof(Status, member), blamed);
  system_store(route.status + offsetof(Status, has_theirs), uint32_t{has_theirs});
  __threadfence_system();
  system_store(route.status + offsetof(Status, fault), code);
}

}  // namespace mdtrt
