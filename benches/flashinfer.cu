#include "flashinfer.h"

static int rank_count = 1;

// FlashInfer sizes its grid for the whole GPU, where each rank here may have only its share.
static cudaError_t attribute_of_share(int* value, cudaDeviceAttr attribute, int device) {
  const cudaError_t status = cudaDeviceGetAttribute(value, attribute, device);
  if (attribute == cudaDevAttrMultiProcessorCount) *value /= rank_count;
  return status;
}
#define cudaDeviceGetAttribute attribute_of_share
#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>
#undef cudaDeviceGetAttribute

// With no GPU to look at, nvcc picks an old one, for which FlashInfer builds but gives wrong sums.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "found no GPU of sm_80 or later; name the target, as in CUDAARCHS=90"
#endif

namespace fusion = flashinfer::trtllm_allreduce_fusion;

template <class T>
static T* upload(const std::vector<T>& values) {
  T* memory = allocate<T>(values.size());
  CUDA(cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  return memory;
}

static __global__ void fill_words(uint32_t* words, size_t count, uint32_t word) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    words[i] = word;
  }
}

// Each rank's table lists all two-shot buffers, all barrier flags, all one-shot buffers (three
// slots each, marked empty with -0.0), and last its own counters.
FlashInfer::FlashInfer(const Harness& harness) : harness_(harness) {
  const int n = rank_count = harness.ranks.size();
  const size_t slot_bytes = n * kMaxElements * sizeof(bf16);
  std::vector<void*> table(3 * n + 1);
  for (int r = 0; r < n; ++r) {
    table[r] = allocate<bf16>(2 * kMaxElements);
    table[n + r] = allocate<int>(256 * n);
    const size_t words = 3 * slot_bytes / sizeof(uint32_t);
    auto* slots = allocate<uint32_t>(words);
    fill_words<<<512, 256>>>(slots, words, 0x80000000);
    table[2 * n + r] = slots;
  }
  for (int r = 0; r < n; ++r) {
    table.back() = upload<int>({0, 0, 0, static_cast<int>(slot_bytes), 0});
    workspaces_.push_back(upload(table));
  }
}

template <fusion::AllReduceFusionPattern kPattern>
static cudaError_t launch_pattern(const fusion::AllReduceFusionParams<bf16>& params, bool pdl) {
  using fusion::allreduce_fusion_kernel_launcher;
  constexpr bool kSumInFp32 = true;
  switch (params.nranks) {
    case 2:
      return allreduce_fusion_kernel_launcher<kPattern, bf16, 2, kSumInFp32>(params, pdl);
    case 4:
      return allreduce_fusion_kernel_launcher<kPattern, bf16, 4, kSumInFp32>(params, pdl);
    case 8:
      return allreduce_fusion_kernel_launcher<kPattern, bf16, 8, kSumInFp32>(params, pdl);
    default:
      return cudaErrorInvalidValue;
  }
}

void FlashInfer::enqueue(int r, const Case& c, bool one_shot, DependentLaunch launch) const {
  using Pattern = fusion::AllReduceFusionPattern;
  const Rank& rank = harness_.ranks[r];
  fusion::AllReduceFusionParams<bf16> params{};
  params.nranks = harness_.ranks.size();
  params.rank = r;
  params.size = c.elements();
  params.hidden_dim = c.hidden;
  params.workspace = workspaces_[r];
  params.allreduce_in = rank.x;
  params.residual_in = rank.residual;
  params.residual_out = rank.new_residual;
  (c.fp8 ? params.quant_out : params.norm_out) = rank.y;
  params.rms_gamma = rank.weight;
  params.rms_eps = kEpsilon;
  params.scale_factor = rank.scale;
  params.use_oneshot = one_shot;
  params.stream = rank.stream;
  params.trigger_completion_at_end = launch != DependentLaunch::kReleaseEarly;
  const bool pdl = launch != DependentLaunch::kOff;
  CUDA(c.fp8 ? launch_pattern<Pattern::kARResidualRMSNormFP8Quant>(params, pdl)
             : launch_pattern<Pattern::kARResidualRMSNorm>(params, pdl));
}
