// Launching a kernel, and each thread's place in its grid.
#pragma once

#include <cuda_runtime.h>

#include "cuda/api.h"

namespace pyshard::cuda {

constexpr int kWarp = 32;
// Drivers before r530 allow no more.
constexpr size_t kMaxArgumentBytes = 4096;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report it again.
  throw std::runtime_error(std::string(cudaGetErrorString(status)) + " (CUDA error " +
                           std::to_string(status) + ")");
}

// Makes a device current for as long as it lives.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    check(cudaSetDevice(device));
  }
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

// The grid may get fewer blocks than were asked for, so every kernel loops over its items.
template <class Argument>
void launch_kernel(void (*kernel)(Argument), int64_t blocks, int threads, Stream stream,
                   const Argument& argument) {
  static_assert(sizeof(Argument) <= kMaxArgumentBytes);
  const DeviceGuard guard(stream.device);
  const dim3 grid(static_cast<unsigned>(min_of<int64_t>(blocks, INT32_MAX))), block(threads);
  void* arguments[] = {const_cast<Argument*>(&argument)};
  // CUDA 12.0 takes a `const T*`, from which a function type cannot be deduced.
  check(cudaLaunchKernel<void(Argument)>(kernel, grid, block, arguments, 0,
                                         reinterpret_cast<cudaStream_t>(stream.handle)));
}

__device__ inline int64_t thread_number() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t thread_count() { return int64_t{gridDim.x} * blockDim.x; }
__device__ inline int64_t warp_number() { return thread_number() / kWarp; }
__device__ inline int64_t warp_count() { return thread_count() / kWarp; }
__device__ inline int lane_number() { return threadIdx.x % kWarp; }

// One for each kind of `Pass`.
void launch(const DrawCentres& pass, Stream stream);
void launch(const MarkSample& pass, Stream stream);
void launch(const ListSample& pass, Stream stream);
void launch(const PrepareSamples& pass, Stream stream);
void launch(const GatherCentres& pass, Stream stream);
void launch(const Exponentiate& pass, Stream stream);
void launch(const CombineRanks& pass, Stream stream);
void launch(const CrossEntropy& pass, Stream stream);
void launch(const NextTile& pass, Stream stream);
void launch(const ProjectCentres& pass, Stream stream);
void launch(const AddOwnGradient& pass, Stream stream);
void launch(const ProjectEmbeddings& pass, Stream stream);
void launch(const ExpandGradient& pass, Stream stream);
void launch(const KeepNearest& pass, Stream stream);
void launch(const FlagNonFinite& pass, Stream stream);
void launch(const PrepareUpdate& pass, Stream stream);
void launch(const Update& pass, Stream stream);

}  // namespace pyshard::cuda
