// Ranks as streams of one GPU: their tensors, the reference that results must match, and the clock.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <vector>

using bf16 = __nv_bfloat16;

#define CUDA(call)                                                       \
  if (cudaError_t status = (call); status != cudaSuccess) {              \
    std::fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(status)); \
    std::exit(1);                                                        \
  }

constexpr int kMaxRanks = 8;
constexpr int kMaxTokens = 2048;
constexpr int kMaxHidden = 8192;
constexpr size_t kMaxElements = size_t{kMaxTokens} * kMaxHidden;
constexpr float kEpsilon = 1e-5f;
constexpr float kScale = 0.02f;

struct Case {
  int tokens;
  int hidden;
  bool fp8;
  // LayerNorm with a shift, in place of RMSNorm.
  bool is_centred = false;
  size_t elements() const { return size_t(tokens) * hidden; }
};

template <class T>
T* allocate(size_t count) {
  T* memory;
  CUDA(cudaMalloc(&memory, count * sizeof(T)));
  CUDA(cudaMemset(memory, 0, count * sizeof(T)));
  return memory;
}

struct Rank {
  cudaStream_t stream;
  bf16 *x, *residual, *weight, *shift, *sum, *y, *new_residual;
  float* scale;
};

struct Inputs {
  const bf16* x[kMaxRanks];
  int count;
};

static __global__ void randomise(bf16* values, size_t count, uint64_t seed) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    uint64_t bits = (i + (seed << 32)) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 31) * 0xd6e8feb86659fd93;
    values[i] = static_cast<float>(bits >> 40) * 0x1p-23f - 1;
  }
}

// One block for each row. The residual must be exact, and y within the rounding of its type.
static __global__ void count_wrong(Inputs inputs, Rank rank, Case c, unsigned* wrong) {
  __shared__ double total, squares;
  const size_t row = size_t(blockIdx.x) * c.hidden;
  const auto residual_at = [&](size_t i) {
    float sum = 0;
    for (int r = 0; r < inputs.count; ++r) sum += float(inputs.x[r][i]);
    return double(float(bf16(float(bf16(sum)) + float(rank.residual[i]))));
  };
  const auto add_up = [&](double& sum, auto term) {
    if (threadIdx.x == 0) sum = 0;
    __syncthreads();
    double mine = 0;
    for (int h = threadIdx.x; h < c.hidden; h += blockDim.x) mine += term(residual_at(row + h));
    atomicAdd(&sum, mine);
    __syncthreads();
    return sum / c.hidden;
  };
  const double mean = c.is_centred ? add_up(total, [](double r) { return r; }) : 0;
  const double variance = add_up(squares, [&](double r) { return (r - mean) * (r - mean); });
  for (int h = threadIdx.x; h < c.hidden; h += blockDim.x) {
    const double r = residual_at(row + h);
    const double shift = c.is_centred ? float(rank.shift[h]) : 0;
    const double expected = (r - mean) / sqrt(variance + kEpsilon) * float(rank.weight[h]) + shift;
    // Where the mean or the shift cancels, fp32's roundings of the terms remain.
    const double cancelled = c.is_centred ? 0x1p-20 : 0;
    const double y = c.fp8 ? float(reinterpret_cast<__nv_fp8_e4m3*>(rank.y)[row + h]) * kScale
                           : float(rank.y[row + h]);
    const double allowed = c.fp8 ? fabs(expected) * (0x1p-4 + 0x1p-7) + kScale * 0x1p-9
                                 : fabs(expected) * (0x1p-8 + 0x1p-18);
    if (float(rank.new_residual[row + h]) != r || !(fabs(y - expected) <= allowed + cancelled)) {
      atomicAdd(wrong, 1);
    }
  }
}

// Holds the ranks back until the host has launched them all, so that launching is not timed.
static __global__ void gate(const volatile int* open) {
  while (!*open) {
  }
}

inline float median(std::vector<float> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// Queues one call for the rank with this index.
using Enqueue = std::function<void(int)>;

// Counts the wrong values of the rank with this index.
using Check = std::function<void(Inputs, int, unsigned*)>;

struct Timing {
  float microseconds;
  unsigned wrong;
};

class Harness {
 public:
  explicit Harness(int count) : ranks(count), wrong_(allocate<unsigned>(1)) {
    for (Rank& rank : ranks) {
      CUDA(cudaStreamCreateWithFlags(&rank.stream, cudaStreamNonBlocking));
      for (bf16** tensor : {&rank.x, &rank.residual, &rank.sum, &rank.y, &rank.new_residual}) {
        *tensor = allocate<bf16>(kMaxElements);
      }
      for (bf16** row : {&rank.weight, &rank.shift}) *row = allocate<bf16>(kMaxHidden);
      rank.scale = allocate<float>(1);
      CUDA(cudaMemcpy(rank.scale, &kScale, sizeof(kScale), cudaMemcpyHostToDevice));
    }
    CUDA(cudaStreamCreateWithFlags(&clock_, cudaStreamNonBlocking));
    for (cudaEvent_t* event : {&start_, &done_, &stop_}) CUDA(cudaEventCreate(event));
    CUDA(cudaMallocHost(&open_, sizeof(int)));
  }

  // The median of 9 replays of a graph on each rank, on fresh random data.
  Timing measure(const Case& c, const Enqueue& enqueue) {
    return measure(c, enqueue, [&](Inputs inputs, int r, unsigned* wrong) {
      count_wrong<<<c.tokens, 256>>>(inputs, ranks[r], c, wrong);
    });
  }

  // The same for any other work than a norm.
  Timing measure(const Case& c, const Enqueue& enqueue, const Check& check) {
    const int calls = c.tokens <= 128 ? 100 : 20;
    std::vector<cudaGraphExec_t> graphs;
    for (size_t r = 0; r < ranks.size(); ++r) {
      reset(ranks[r], c);
      graphs.push_back(capture(r, calls, enqueue));
    }
    CUDA(cudaDeviceSynchronize());
    replay(graphs);
    std::vector<float> times(9);
    for (float& time : times) time = replay(graphs) * 1000 / calls;
    for (cudaGraphExec_t graph : graphs) CUDA(cudaGraphExecDestroy(graph));
    return {median(times), wrong_values(check)};
  }

  std::vector<Rank> ranks;

 private:
  void reset(Rank& rank, const Case& c) {
    for (bf16* input : {rank.x, rank.residual})
      randomise<<<512, 256>>>(input, c.elements(), ++seed_);
    for (bf16* row : {rank.weight, rank.shift}) randomise<<<32, 256>>>(row, c.hidden, ++seed_);
    for (bf16* output : {rank.y, rank.new_residual}) {
      CUDA(cudaMemset(output, 0xff, c.elements() * sizeof(bf16)));
    }
  }

  cudaGraphExec_t capture(int r, int calls, const Enqueue& enqueue) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CUDA(cudaStreamBeginCapture(ranks[r].stream, cudaStreamCaptureModeRelaxed));
    for (int call = 0; call < calls; ++call) enqueue(r);
    CUDA(cudaStreamEndCapture(ranks[r].stream, &graph));
    CUDA(cudaGraphInstantiate(&executable, graph));
    CUDA(cudaGraphUpload(executable, ranks[r].stream));
    CUDA(cudaGraphDestroy(graph));
    return executable;
  }

  // Milliseconds from the gate's opening until the last rank is done.
  float replay(const std::vector<cudaGraphExec_t>& graphs) {
    *open_ = 0;
    gate<<<1, 1, 0, clock_>>>(open_);
    CUDA(cudaEventRecord(start_, clock_));
    for (size_t r = 0; r < ranks.size(); ++r) {
      CUDA(cudaStreamWaitEvent(ranks[r].stream, start_));
      CUDA(cudaGraphLaunch(graphs[r], ranks[r].stream));
    }
    for (Rank& rank : ranks) {
      CUDA(cudaEventRecord(done_, rank.stream));
      CUDA(cudaStreamWaitEvent(clock_, done_));
    }
    CUDA(cudaEventRecord(stop_, clock_));
    *static_cast<volatile int*>(open_) = 1;
    CUDA(cudaEventSynchronize(stop_));
    float milliseconds;
    CUDA(cudaEventElapsedTime(&milliseconds, start_, stop_));
    return milliseconds;
  }

  unsigned wrong_values(const Check& check) {
    Inputs inputs{};
    for (const Rank& rank : ranks) inputs.x[inputs.count++] = rank.x;
    unsigned wrong = 0;
    CUDA(cudaMemset(wrong_, 0, sizeof(wrong)));
    for (int r = 0; r < inputs.count; ++r) check(inputs, r, wrong_);
    CUDA(cudaMemcpy(&wrong, wrong_, sizeof(wrong), cudaMemcpyDeviceToHost));
    return wrong;
  }

  unsigned* wrong_;
  int* open_;
  cudaStream_t clock_;
  cudaEvent_t start_, done_, stop_;
  uint64_t seed_ = 0;
};

// Readies CUDA, prints the GPU's name, and returns the number of ranks that the arguments give.
inline int set_up(int argc, char** argv) {
  const int ranks = argc == 2 ? std::atoi(argv[1]) : 0;
  if (ranks != 2 && ranks != 4 && ranks != 8) {
    std::fprintf(stderr, "usage: %s 2|4|8\n", argv[0]);
    std::exit(2);
  }
  // Streams that shared a hardware queue, or a kernel loaded late, would wait for a spinning rank.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);

  cudaDeviceProp gpu;
  CUDA(cudaGetDeviceProperties(&gpu, 0));
  std::printf("%s\n", gpu.name);
  return ranks;
}
