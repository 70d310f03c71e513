// The least that a launch costs the host. As mdtrt's launches, it goes straight to the driver and
// may start early: the runtime's usual launch takes longer, which would hide some of our time.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include "harness.cuh"

static __global__ void nothing() {}

class EmptyKernel {
 public:
  EmptyKernel() {
    CUDA(cudaGetFuncBySymbol(&function_, reinterpret_cast<const void*>(nothing)));
    CUDA(cudaDeviceGetAttribute(&major_, cudaDevAttrComputeCapabilityMajor, 0));
  }

  void launch(cudaStream_t stream) const {
    CUlaunchAttribute early{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    early.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{1, 1, 1, 1, 1, 1, 0, stream, &early, major_ >= 9};
    CUDA(static_cast<cudaError_t>(launch_(&config, function_, nullptr, nullptr)));
  }

 private:
  // Looked up, so that the benchmark builds where there is no driver.
  decltype(&cuLaunchKernelEx) launch_ = reinterpret_cast<decltype(&cuLaunchKernelEx)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchKernelEx"));
  CUfunction function_;
  int major_;
};
