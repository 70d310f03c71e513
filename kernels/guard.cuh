// The two kernels around a call on NCCL, which itself checks nothing.
//
// The first writes this member's *record*, a hash of the call's header and number. NCCL gathers
// the records beside the data. The second looks at them all, and poisons the outputs unless they
// are equal and the channel is well. A member that has failed writes no record, so the others get
// an old one. Each kernel is one block.
#pragma once

#include <cstddef>

#include "tensor.cuh"

namespace mdtrt {

MDTRT_INLINE uint64_t record_of(const GuardParams& p, uint64_t call) {
  return (uint64_t{p.hash[1]} << 32 | p.hash[0]) ^ call * 0x9e3779b97f4a7c15;
}

MDTRT_INLINE uint64_t& gathered_record(const GuardParams& p, uint32_t member) {
  return global<uint64_t>(p.state + GUARD_RECORDS_AT + member * GUARD_RECORD_BYTES);
}

// The host must know the cause before any kernel acts on the failure.
MDTRT_INLINE void fail_guard(const GuardParams& p, uint32_t fault) {
  if (fault) system_store(p.status + offsetof(GuardStatus, fault), fault);
  __threadfence_system();
  atomicExch(&global<GuardState>(p.state).has_failed, 1);
}

// The other call may be sending from the staging buffer, with a record that its peers will accept.
// So this one's later kernels must wait until it has ended, or until those have heard of the
// failure.
MDTRT_INLINE void give_way(const GuardParams& p) {
  constexpr uint64_t kLongestNs = 1'000'000'000;
  fail_guard(p, FAULT_IN_USE);
  const uint64_t since = now_ns();
  while (atomicOr(&global<GuardState>(p.state).is_in_use, 0) && now_ns() - since < kLongestNs) {
    __nanosleep(100'000);
  }
}

MDTRT_INLINE void run_begin_guard(const GuardParams& p) {
  GuardState& state = global<GuardState>(p.state);
  wait_for_previous_kernel();
  const uint64_t call = state.calls + 1;
  bool is_refused = false;
  if (threadIdx.x == 0) {
    const bool had_failed = state.has_failed, was_in_use = atomicExch(&state.is_in_use, 1);
    if (was_in_use && !had_failed) give_way(p);
    is_refused = had_failed || was_in_use;
  }
  if (__syncthreads_or(is_refused)) return;

  // The header and the number lie together, so that they cross PCIe as one write.
  static_assert(offsetof(GuardStatus, call) == HEADER_WORDS * sizeof(uint32_t));
  if (threadIdx.x < HEADER_WORDS + 2) {
    const uint32_t number = static_cast<uint32_t>(threadIdx.x == HEADER_WORDS ? call : call >> 32);
    system_store(p.status + threadIdx.x * sizeof(uint32_t),
                 threadIdx.x < HEADER_WORDS ? p.header[threadIdx.x % HEADER_WORDS] : number);
  }
  const uint64_t record = record_of(p, call);
  if (threadIdx.x == 0) state.calls = call, gathered_record(p, p.index) = record;
}

__device__ __noinline__ void poison_outputs(const GuardParams& p) {
  for (const Output& output : p.outputs) {
    for (uint64_t at = threadIdx.x * VECTOR_BYTES; at < output.bytes;
         at += blockDim.x * VECTOR_BYTES) {
      store_bytes({output.address + at}, output.bytes - at, splat(output.poison));
    }
  }
}

// The host says that the channel has failed long before any member aborts NCCL, whose kernels then
// end with anything in the outputs. So a recent answer serves, and saves a round trip over PCIe.
MDTRT_INLINE bool was_lately_healthy(const GuardParams& p) {
  constexpr uint64_t kLongestNs = 10'000'000;
  uint64_t& healthy_at = global<GuardState>(p.state).healthy_at;
  const uint64_t then = healthy_at, now = now_ns();
  if (now - then < kLongestNs) return true;
  if (system_load(p.status + offsetof(GuardStatus, health)) != HEALTHY) return false;
  healthy_at = now;
  return true;
}

MDTRT_INLINE void run_end_guard(const GuardParams& p) {
  GuardState& state = global<GuardState>(p.state);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const uint64_t call = state.calls, record = record_of(p, call);
  bool is_bad = state.has_failed;
  if (threadIdx.x == blockDim.x - 1) is_bad |= !was_lately_healthy(p);
#pragma unroll 1
  for (uint32_t member = threadIdx.x; member < p.members; member += blockDim.x) {
    is_bad |= gathered_record(p, member) != record;
  }

  if (__syncthreads_or(is_bad)) {
    if (threadIdx.x == 0) {
      const uint32_t health = system_load(p.status + offsetof(GuardStatus, health));
      const bool is_first = health == HEALTHY && !atomicOr(&state.has_failed, 0);
      fail_guard(p, health == REVOKED ? FAULT_REVOKED : is_first ? FAULT_MISMATCH : 0);
    }
    poison_outputs(p);
  } else if (threadIdx.x == 0) {
    system_store(p.status + offsetof(GuardStatus, last_ended), static_cast<uint32_t>(call));
  }
  if (threadIdx.x == 0) state.is_in_use = 0;
  write_token(p.token);
}

}  // namespace mdtrt
