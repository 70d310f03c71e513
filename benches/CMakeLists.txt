# Run by `make bench`, which sets FLASHINFER_DATA to the `data` folder of FlashInfer's wheel, and
# NCCL_ROOT to the `nccl` folder of NCCL's.
cmake_minimum_required(VERSION 3.25)

include(../cmake/FindNvcc.cmake)
set(CMAKE_CUDA_COMPILER "${NVCC}")
# NVIDIA's wheels keep their libraries in lib, where nvcc does not look.
set(CMAKE_CUDA_FLAGS_INIT "-L${NVCC_ROOT}/lib")
if(NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES native)
endif()
project(mdtrt_benches CUDA)

set(root "${PROJECT_SOURCE_DIR}/..")
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
add_executable(compare compare.cu flashinfer.cu)
add_executable(diffusion diffusion.cu)
foreach(program compare diffusion)
  target_compile_features(${program} PRIVATE cuda_std_17)
  target_compile_options(${program} PRIVATE -O3 --expt-relaxed-constexpr)
  target_include_directories(${program} PRIVATE "${root}/shim/include")
  target_include_directories(${program} SYSTEM PRIVATE
    "${FLASHINFER_DATA}/include" "${FLASHINFER_DATA}/spdlog/include" "${NCCL_ROOT}/include")
  target_link_directories(${program} PRIVATE "${root}/target/release" "${NCCL_ROOT}/lib")
  target_link_libraries(${program} PRIVATE mdtrt pthread dl)
endforeach()
target_link_libraries(diffusion PRIVATE :libnccl.so.2)
