// Single instructions that C++ cannot spell, and the vector that lanes move.
#pragma once

#include <cstdint>

#include "params.h"

#define MDTRT_INLINE __device__ __forceinline__

namespace mdtrt {

using Vector = uint4;
// Indexed only by constants, so that it stays in registers.
using Slots = Vector[SLOTS];

constexpr uint32_t kAllLanes = 0xffffffffu;

MDTRT_INLINE uint32_t lane_id() { return threadIdx.x % LANES; }
MDTRT_INLINE uint32_t block_warps() { return blockDim.x / LANES; }
// The shuffle shows the compiler that all lanes agree, which frees vector registers.
MDTRT_INLINE uint32_t warp_in_block() { return __shfl_sync(kAllLanes, threadIdx.x / LANES, 0); }
MDTRT_INLINE uint32_t block_in_grid() { return blockIdx.y * gridDim.x + blockIdx.x; }
MDTRT_INLINE uint32_t warp_in_grid() { return block_in_grid() * block_warps() + warp_in_block(); }
MDTRT_INLINE uint32_t ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }
MDTRT_INLINE bool has(uint32_t bits, uint32_t index) { return bits & 1u << index; }
MDTRT_INLINE uint32_t low_bits(uint32_t count) { return (1u << count) - 1; }
MDTRT_INLINE Vector splat(uint32_t word) { return {word, word, word, word}; }

template <class Value>
MDTRT_INLINE Value& global(uint64_t address) {
  auto* pointer = reinterpret_cast<Value*>(address);
  __builtin_assume(__isGlobal(pointer));
  return *pointer;
}

// Memory that another GPU or the host touches goes through these four alone. Each 64-bit half of a
// vector is one relaxed access at system scope; nothing is assumed about the two together.

MDTRT_INLINE void system_store(uint64_t address, Vector value, bool wanted = true) {
  asm volatile(
      "{ .reg .b64 a, b; .reg .pred p; setp.ne.b32 p, %5, 0;\n"
      "mov.b64 a, {%1, %2}; mov.b64 b, {%3, %4};\n"
      "@p st.relaxed.sys.global.v2.b64 [%0], {a, b}; }" ::"l"(address),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(int{wanted})
      : "memory");
}

MDTRT_INLINE Vector system_load_vector(uint64_t address) {
  Vector value;
  asm volatile(
      "{ .reg .b64 a, b; ld.relaxed.sys.global.v2.b64 {a, b}, [%4];\n"
      "mov.b64 {%0, %1}, a; mov.b64 {%2, %3}, b; }"
      : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
      : "l"(address)
      : "memory");
  return value;
}

MDTRT_INLINE void system_store(uint64_t address, uint32_t value) {
  asm volatile("st.relaxed.sys.global.b32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

MDTRT_INLINE uint32_t system_load(uint64_t address) {
  uint32_t value;
  asm volatile("ld.relaxed.sys.global.b32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

// For a tensor that is read once, and so should not push the weights out of L1.
MDTRT_INLINE Vector load_once(uint64_t address) {
  Vector value;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address)
               : "memory");
  return value;
}

// Unlike atomicAdd, asks for no answer.
MDTRT_INLINE void increment(uint64_t address) {
  asm volatile("red.relaxed.sys.global.add.u64 [%0], 1;" ::"l"(address) : "memory");
}

MDTRT_INLINE void prefetch(uint64_t address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

MDTRT_INLINE void prefetch_near(uint64_t address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

#if __CUDA_ARCH__ >= 900
// One request for whole, aligned vectors. All lanes call this together, with the same range.
MDTRT_INLINE void prefetch_range(uint64_t address, uint32_t bytes) {
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff;\n"
      "@p cp.async.bulk.prefetch.L2.global [%0], %1; }" ::"l"(address),
      "r"(bytes));
}
#endif

MDTRT_INLINE uint64_t now_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Programmatic dependent launch: nothing that an earlier kernel wrote may be read before this.
MDTRT_INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

MDTRT_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Unlike fminf and fmaxf, these keep a NaN.
MDTRT_INLINE float least(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

MDTRT_INLINE float greatest(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

}  // namespace mdtrt
