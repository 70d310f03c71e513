// The two kernels around a call on NCCL, which itself checks nothing.
//
// The first writes this member's *record*, a hash of the call's header and number. The second looks
// at all members' records, and poisons the outputs unless they are equal and the channel is well. A
// member that has failed writes no record, so the others get an old one. Each kernel is one block.
//
// NCCL gathers the records beside the data. For a small call that would be most of the time, so
// there each piece is copied to the staging buffer and gets the record as a *trailer*, one element
// for each bit. A trailer that is moved comes out as it went in, and one that is summed N times as
// large.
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

// Copies `pieces` into the staging buffer or out of it.
template <bool kIsInput>
MDTRT_INLINE void copy_staged(const GuardParams& p, const StagedPieces& pieces) {
  constexpr uint32_t kInFlight = 4;
  const uint32_t per_piece = (p.piece_bytes + VECTOR_BYTES - 1) / VECTOR_BYTES;
  const uint32_t vectors = pieces.tensor ? per_piece * pieces.count : 0;
  const bool is_aligned = (pieces.tensor | p.piece_bytes) % VECTOR_BYTES == 0;
  for (uint32_t first = threadIdx.x; first < vectors; first += kInFlight * blockDim.x) {
    const auto each = [&](auto body) {
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; ++i) {
        const uint32_t index = first + i * blockDim.x;
        if (index >= vectors) break;
        const uint32_t piece = index / per_piece, at = index % per_piece * VECTOR_BYTES;
        body(i, pieces.tensor + piece * p.piece_bytes + at, p.piece_bytes - at,
             global<Vector>(pieces.staged + piece * p.piece_stride + at));
      }
    };
    Vector values[kInFlight];
    each([&](uint32_t i, uint64_t tensor, uint32_t left, Vector& staged) {
      values[i] = !kIsInput ? staged : is_aligned ? load_once(tensor) : load_bytes({tensor}, left);
    });
    each([&](uint32_t i, uint64_t tensor, uint32_t left, Vector& staged) {
      if (kIsInput) {
        staged = values[i];
      } else if (is_aligned) {
        global<Vector>(tensor) = values[i];
      } else {
        store_bytes({tensor}, left, values[i]);
      }
    });
  }
}

// Calls `body(word, due)` for each word of the trailers of `pieces`, with what it holds for
// `record`.
template <class Body>
MDTRT_INLINE void each_trailer_word(const GuardParams& p, const StagedPieces& pieces,
                                    uint64_t record, Body body) {
  const uint32_t width = p.element_bytes, words = TRAILER_ELEMENTS * width / sizeof(uint64_t);
  for (uint32_t index = threadIdx.x; index < words * pieces.count; index += blockDim.x) {
    const uint32_t piece = index / words, word = index % words;
    uint64_t due = 0;
    for (uint32_t byte = 0; byte < sizeof(uint64_t); byte += width) {
      if (record >> (word * sizeof(uint64_t) + byte) / width & 1) due |= pieces.one << 8 * byte;
    }
    const uint64_t end = pieces.staged + (piece + 1) * p.piece_stride;
    body(global<uint64_t>(end - (words - word) * sizeof(uint64_t)), due);
  }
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
  copy_staged<true>(p, p.sent);
  each_trailer_word(p, p.sent, record, [](uint64_t& word, uint64_t due) { word = due; });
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
  const uint64_t call = state.calls, record = record_of(p, call);
  bool is_bad = state.has_failed;
  copy_staged<false>(p, p.received);
  each_trailer_word(p, p.received, record,
                    [&](uint64_t word, uint64_t due) { is_bad |= word != due; });
  const uint32_t gathered = p.received.count ? 0 : p.members;
  for (uint32_t member = threadIdx.x; member < gathered; member += blockDim.x) {
    is_bad |= gathered_record(p, member) != record;
  }

  if (__syncthreads_or(is_bad || health != HEALTHY)) {
    if (threadIdx.x == 0) {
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
