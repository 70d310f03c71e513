// Shows every warp of a block, or of a cluster along x, the values that all of them post.
#pragma once

#include "floats.cuh"

namespace mdtrt {

template <class Value>
class ReduceScratch {
 public:
  MDTRT_INLINE ReduceScratch() {
#if __CUDA_ARCH__ >= 900
    if (gridDim.x == 1) return;
    if (threadIdx.x < 2) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;\n"
          "fence.mbarrier_init.release.cluster;" ::"r"(shared(&page(threadIdx.x).barrier))
          : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
  }

  // One round, by every thread. Groups of kLanes lanes hold the same arguments, and if `wanted`
  // post `value` as entry `index`. Returns all `count` entries, valid until the next round.
  template <uint32_t kLanes>
  MDTRT_INLINE const Value* share(Value value, uint32_t index, bool wanted, uint32_t count) {
    // Two pages suffice: a warp that is two rounds ahead has seen all warps finish this one.
    Page& now = page(round_ % 2);
    if (gridDim.x == 1) {
      if (wanted && lane_id() % kLanes == 0) now.entries[index] = value;
      __syncthreads();
    } else {
      share_with_cluster<kLanes>(now, value, index, wanted, count);
    }
    // Only the low two bits matter, and whether this is the first round.
    round_ = (round_ + 1) % 4 | 4;
    return now.entries;
  }

 private:
  struct Page {
    uint64_t barrier;
    Value entries[PASS_LINES];
  };

  static MDTRT_INLINE Page& page(uint32_t index) {
    __shared__ Page pages[2];
    return pages[index];
  }

  static MDTRT_INLINE void post(uint32_t entry, float value, uint32_t barrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
            entry),
        "r"(__float_as_uint(value)), "r"(barrier)
        : "memory");
  }

  static MDTRT_INLINE void post(uint32_t entry, float2 value, uint32_t barrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
            entry),
        "l"(bit_cast<uint64_t>(value)), "r"(barrier)
        : "memory");
  }

  // The same shared address in another block of the cluster.
  static MDTRT_INLINE uint32_t in_block(uint32_t address, uint32_t block) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
    return address;
  }

  static MDTRT_INLINE uint32_t shared(const void* local) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(local));
  }

  // Counts arriving bytes, since a cluster barrier would also wait for this warp's pushes to peers.
  // No block ends before all that is meant for it has arrived.
  template <uint32_t kLanes>
  MDTRT_INLINE void share_with_cluster(Page& now, Value value, uint32_t index, bool wanted,
                                       uint32_t count) const {
#if __CUDA_ARCH__ >= 900
    const uint32_t barrier = shared(&now.barrier);
    if (round_ == 0) asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory");
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                   "r"(count * uint32_t{sizeof(Value)})
                   : "memory");
    }
#pragma unroll
    for (uint32_t first = 0; first < CLUSTER_BLOCKS; first += kLanes) {
      const uint32_t block = first + lane_id() % kLanes;
      if (!wanted || block >= gridDim.x) continue;
      post(in_block(shared(now.entries + index), block), value, in_block(barrier, block));
    }
    // Bounded, because every warp's waits for other members are, and it then posts.
    for (uint32_t done = 0; !done;) {
      asm volatile(
          "{ .reg .pred p;\n"
          "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;\n"
          "selp.b32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(barrier), "r"(round_ / 2 % 2)
          : "memory");
    }
    __syncwarp();
#endif
  }

  uint32_t round_ = 0;
};

}  // namespace mdtrt
