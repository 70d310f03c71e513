// The two kernels around a call on NCCL, which itself checks nothing.
//
// The first writes this member's *record*: the hash of the call's header, and the call's number.
// NCCL gathers all members' records beside the data. The second compares them, and poisons the
// outputs unless they are equal and the channel is well. A member that has failed writes no record,
// so the others get an old one. Each kernel is one block.
#pragma once

#include <cstddef>

#include "tensor.cuh"

namespace mdtrt {

MDTRT_INLINE Vector& record_of(const GuardParams& p, uint32_t member) {
  return global<Vector>(p.state + GUARD_RECORDS_AT + member * sizeof(Vector));
}

// The host must know the cause before any kernel acts on the failure.
MDTRT_INLINE void fail_guard(const GuardParams& p, uint32_t fault) {
  if (fault) system_store(p.status + offsetof(GuardStatus, fault), fault);
  __threadfence_system();
  atomicExch(&global<GuardState>(p.state).has_failed, 1);
}

MDTRT_INLINE void run_begin_guard(const GuardParams& p) {
  GuardState& state = global<GuardState>(p.state);
  wait_for_previous_kernel();
  uint32_t was_in_use = 0;
  if (lane_id() == 0) was_in_use = atomicExch(&state.is_in_use, 1);
  const uint64_t call = state.calls + 1;
  if (ballot(state.has_failed)) return;
  if (ballot(was_in_use)) {
    if (lane_id() == 0) fail_guard(p, FAULT_IN_USE);
    return;
  }

  const uint32_t low = static_cast<uint32_t>(call), high = static_cast<uint32_t>(call >> 32);
  // The header and the number lie together, so that they cross PCIe as one write.
  static_assert(offsetof(GuardStatus, call) == HEADER_WORDS * sizeof(uint32_t));
  if (lane_id() < HEADER_WORDS + 2) {
    const uint32_t number = lane_id() == HEADER_WORDS ? low : high;
    system_store(p.status + lane_id() * sizeof(uint32_t),
                 lane_id() < HEADER_WORDS ? p.header[lane_id() % HEADER_WORDS] : number);
  }
  if (lane_id() == 0) {
    state.calls = call;
    record_of(p, p.index) = {p.hash[0], p.hash[1], low, high};
  }
}

__device__ __noinline__ void poison_outputs(const GuardParams& p) {
  for (const Output& output : p.outputs) {
    for (uint64_t at = threadIdx.x * VECTOR_BYTES; at < output.bytes;
         at += blockDim.x * VECTOR_BYTES) {
      store_bytes({output.address + at}, output.bytes - at, splat(output.poison));
    }
  }
}

MDTRT_INLINE void run_end_guard(const GuardParams& p) {
  GuardState& state = global<GuardState>(p.state);
  wait_for_previous_kernel();
  let_next_kernel_start();
  // The host says so before it aborts NCCL, whose kernels then end with anything in the outputs.
  uint32_t health = HEALTHY;
  if (threadIdx.x == 0) health = system_load(p.status + offsetof(GuardStatus, health));
  const bool had_failed = state.has_failed;
  const uint32_t low = static_cast<uint32_t>(state.calls);
  const uint32_t high = static_cast<uint32_t>(state.calls >> 32);
  bool differs = false;
  for (uint32_t member = threadIdx.x; member < p.members; member += blockDim.x) {
    const Vector record = record_of(p, member);
    differs |=
        (record.x ^ p.hash[0]) | (record.y ^ p.hash[1]) | (record.z ^ low) | (record.w ^ high);
  }

  if (__syncthreads_or(differs || had_failed || health != HEALTHY)) {
    if (threadIdx.x == 0) {
      const bool is_first = health == HEALTHY && !atomicOr(&state.has_failed, 0);
      fail_guard(p, health == REVOKED ? FAULT_REVOKED : is_first ? FAULT_MISMATCH : 0);
    }
    poison_outputs(p);
  } else if (threadIdx.x == 0) {
    system_store(p.status + offsetof(GuardStatus, last_ended), low);
    state.is_in_use = 0;
  }
  write_token(p.token);
}

}  // namespace mdtrt
