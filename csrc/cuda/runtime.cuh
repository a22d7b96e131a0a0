#pragma once

#include <cuda_runtime.h>

#include "cuda/api.h"

namespace pyshard::cuda {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(status));
  }
}

// Launches on the stream's device, and then restores the caller's.
template <class Argument>
void launch(void (*kernel)(Argument), int64_t blocks, int threads, Stream stream,
            const Argument& argument) {
  int previous;
  check(cudaGetDevice(&previous));
  check(cudaSetDevice(stream.device));
  const auto grid = static_cast<unsigned>(min_of<int64_t>(blocks, INT32_MAX));
  kernel<<<grid, threads, 0, reinterpret_cast<cudaStream_t>(stream.handle)>>>(argument);
  const cudaError_t status = cudaGetLastError();
  if (previous != stream.device) check(cudaSetDevice(previous));
  check(status);
}

}  // namespace pyshard::cuda
