// As much of CUDA as our kernels use, so that g++ compiles the real .cu files for the host.
#pragma once

#include <cxxabi.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <typeinfo>

#include "device.h"

#define CUDART_VERSION 13000
#define __CUDA_ARCH_LIST__ 900

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
// A block has a host thread to itself.
#define __shared__ static thread_local

struct dim3 {
  explicit dim3(unsigned size) : x(size) {}
  unsigned x;
};

#define threadIdx dim3(standin::position().thread)
#define blockDim dim3(standin::position().threads)
#define blockIdx dim3(standin::position().block)
#define gridDim dim3(standin::position().blocks)

inline void __syncthreads() { standin::sync_block(); }

// Only whole warps shuffle.
template <class T>
T __shfl_sync(unsigned mask, T value, int source_lane) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  if (mask != 0xffffffffu) std::abort();
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = standin::shuffle(bits, source_lane & 31);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lanes) {
  return __shfl_sync(mask, value, threadIdx.x ^ lanes);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  if (mask != 0xffffffffu) std::abort();
  return standin::ballot(vote);
}

inline unsigned atomicOr(unsigned* word, unsigned bits) {
  return __atomic_fetch_or(word, bits, __ATOMIC_RELAXED);
}

#define __ffs __builtin_ffs
#define __popc __builtin_popcount
#define __expf expf

using cudaError_t = int;
using cudaStream_t = void*;
constexpr cudaError_t cudaSuccess = 0;

struct cudaDeviceProp {
  const char* name = "stand-in";
};
struct cudaFuncAttributes {};

inline const char* cudaGetErrorString(cudaError_t status) {
  return standin::describe_status(status);
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }

inline cudaError_t cudaGetDeviceCount(int* count) {
  *count = standin::kDevices;
  return standin::driver_status();
}

inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp*, int) { return cudaSuccess; }

inline cudaError_t cudaGetDevice(int* device) {
  *device = standin::current_device();
  return cudaSuccess;
}

inline cudaError_t cudaSetDevice(int device) {
  standin::set_device(device);
  return cudaSuccess;
}

inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) {
  return standin::driver_status();
}

template <class Argument>
Argument argument_of(void (*kernel)(Argument));

// Declared as in CUDA 12.0, the oldest that we support. The launch is named for the type of its
// argument, and is over when this returns.
template <class Kernel>
cudaError_t cudaLaunchKernel(const Kernel* kernel, dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
  using Argument = decltype(argument_of(kernel));
  static const std::string name = [] {
    char* text = abi::__cxa_demangle(typeid(Argument).name(), nullptr, nullptr, nullptr);
    const std::string copy = text;
    std::free(text);
    return copy;
  }();
  const Argument& argument = *static_cast<Argument*>(arguments[0]);
  return standin::run_grid(name, grid.x, block.x, reinterpret_cast<uintptr_t>(stream),
                           [=] { kernel(argument); });
}
