// One small kernel that is right, or has a fault of the caller's choice.
#include <cuda_runtime.h>

namespace {

constexpr int kThreads = 64;

struct Reversal {
  int* values;
  bool has_barrier;
  int threads_at_barrier;
};

void reverse(const Reversal r) {
  __shared__ int staged[kThreads];
  const int thread = threadIdx.x;
  staged[thread] = r.values[thread];
  if (r.has_barrier && thread < r.threads_at_barrier) __syncthreads();
  r.values[thread] = staged[kThreads - 1 - thread];
}

}  // namespace

// Reverses 64 numbers. Returns null, or CUDA's error.
extern "C" const char* reverse_64(int* values, bool has_barrier, int threads_at_barrier) {
  Reversal reversal{values, has_barrier, threads_at_barrier};
  void* arguments[] = {&reversal};
  const cudaError_t status =
      cudaLaunchKernel<void(Reversal)>(reverse, dim3(1), dim3(kThreads), arguments, 0, 0);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
