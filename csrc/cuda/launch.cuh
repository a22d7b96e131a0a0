// Launching a kernel that nvcc has compiled, through CUDA's runtime.
#pragma once

#include <cuda_runtime.h>

#include "cuda/api.h"

#define PYSHARD_KERNEL(...) __VA_ARGS__

namespace pyshard::cuda {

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

}  // namespace pyshard::cuda
