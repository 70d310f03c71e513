// Ulysses' exchange as others make it: NCCL's all-to-all with a transpose, and FlashInfer's kernel.
#pragma once

#include <nccl.h>

#include <flashinfer/comm/ulysses_all_to_all.cuh>
#include <thread>

#include "harness.cuh"

#define NCCL(call)                                                       \
  if (ncclResult_t status = (call); status != ncclSuccess) {             \
    std::fprintf(stderr, "%s: %s\n", #call, ncclGetErrorString(status)); \
    std::exit(1);                                                        \
  }

// One rank has [tokens, heads, 128] before attention, and [ranks * tokens, heads / ranks, 128] in
// it.
struct Ulysses {
  static constexpr int kHeadSize = 128;
  int tokens;
  int heads;
  bool before_attention;
  size_t elements() const { return size_t(tokens) * heads * kHeadSize; }
};

// [a, b, run] to [b, a, run], in vectors.
static __global__ void transpose(const uint4* in, uint4* out, unsigned a, unsigned b,
                                 unsigned run) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x, row = i / run;
  if (row < a * b) out[i] = in[(row % a * b + row / a) * run + i % run];
}

class NcclUlysses {
 public:
  explicit NcclUlysses(const Harness& harness) : ranks_(harness.ranks), comms_(ranks_.size()) {
    ncclUniqueId id;
    NCCL(ncclGetUniqueId(&id));
    std::vector<std::thread> threads;
    for (size_t r = 0; r < comms_.size(); ++r) {
      threads.emplace_back([this, id, r] {
        NCCL(ncclCommInitRank(&comms_[r], comms_.size(), id, r));
        // NCCL connects at first use, for which all ranks must be there.
        exchange(r, ranks_[r].x, ranks_[r].y, kMaxElements);
        CUDA(cudaStreamSynchronize(ranks_[r].stream));
      });
    }
    for (std::thread& thread : threads) thread.join();
  }

  // With a batch of one, the side that is split by tokens needs no transpose.
  void enqueue(int r, const Ulysses& u) const {
    const Rank& rank = ranks_[r];
    const unsigned count = ranks_.size(), vectors = u.elements() / 8;
    const auto swap = [&](const bf16* in, bf16* out, unsigned a, unsigned b) {
      transpose<<<(vectors + 255) / 256, 256, 0, rank.stream>>>(
          reinterpret_cast<const uint4*>(in), reinterpret_cast<uint4*>(out), a, b, vectors / a / b);
    };
    if (u.before_attention) {
      swap(rank.x, rank.sum, u.tokens, count);
      exchange(r, rank.sum, rank.y, u.elements());
    } else {
      exchange(r, rank.x, rank.sum, u.elements());
      swap(rank.sum, rank.y, count, u.tokens);
    }
  }

 private:
  void exchange(int r, const bf16* in, bf16* out, size_t elements) const {
    NCCL(
        ncclAlltoAll(in, out, elements / ranks_.size(), ncclBfloat16, comms_[r], ranks_[r].stream));
  }

  const std::vector<Rank>& ranks_;
  std::vector<ncclComm_t> comms_;
};

// Its kernel reads or writes a buffer that the ranks share, so its launcher adds one copy.
class FlashInferUlysses {
 public:
  explicit FlashInferUlysses(const Harness& harness) : ranks_(harness.ranks) {
    for (size_t r = 0; r < ranks_.size(); ++r) {
      shared_.ptrs[r] = ranks_[r].sum;
      signals_.signals[r] = allocate<vllm::Signal>(flashinfer::comm::ulysses::kUlyssesSignalSlots);
    }
    CUDA(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, 0));
  }

  // `per_multiprocessor` blocks of all ranks together must be resident at once.
  void enqueue(int r, const Ulysses& u, int per_multiprocessor) const {
    const Rank& rank = ranks_[r];
    const auto copy = [&](bf16* to, const bf16* from) {
      CUDA(cudaMemcpyAsync(to, from, u.elements() * sizeof(bf16), cudaMemcpyDefault, rank.stream));
    };
    if (!u.before_attention) copy(rank.sum, rank.x);
    const int count = ranks_.size();
    const int share = std::min(multiprocessors_ * per_multiprocessor / count,
                               flashinfer::comm::ulysses::kUlyssesMaxBlocks);
    const auto kernel = count == 2 ? pick<2>(u) : count == 4 ? pick<4>(u) : pick<8>(u);
    kernel<<<share / count * count, flashinfer::comm::ulysses::kUlyssesThreads, 0, rank.stream>>>(
        u.before_attention ? rank.x : rank.y, shared_, signals_, signals_.signals[r], r, 1,
        u.tokens, u.heads / count, Ulysses::kHeadSize, true);
    if (u.before_attention) copy(rank.y, rank.sum);
  }

  int most_per_multiprocessor(const Ulysses& u) const {
    const int count = ranks_.size();
    int blocks;
    CUDA(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks,
                                                       count == 2   ? pick<2>(u)
                                                       : count == 4 ? pick<4>(u)
                                                                    : pick<8>(u),
                                                       flashinfer::comm::ulysses::kUlyssesThreads,
                                                       0));
    return blocks;
  }

 private:
  using Kernel = decltype(&flashinfer::comm::ulysses::ulysses_a2a_kernel<bf16, 2, 0>);

  template <int kRanks>
  static Kernel pick(const Ulysses& u) {
    using flashinfer::comm::ulysses::ulysses_a2a_kernel;
    return u.before_attention ? ulysses_a2a_kernel<bf16, kRanks, 0>
                              : ulysses_a2a_kernel<bf16, kRanks, 1>;
  }

  const std::vector<Rank>& ranks_;
  vllm::RankData shared_{};
  vllm::RankSignals signals_{};
  int multiprocessors_;
};
