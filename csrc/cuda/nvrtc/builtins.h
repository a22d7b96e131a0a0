// CUDA's keywords and built-in functions, for the host compiler. It must parse the kernels to name
// them, but it never emits one, so nothing here has a definition.
#pragma once

#define __global__ inline
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

namespace pyshard::cuda {

struct Dim3 {
  unsigned x, y, z;
};
extern const Dim3 threadIdx, blockDim, blockIdx, gridDim;

void __syncthreads();
void __syncwarp();
void __threadfence();
unsigned __ballot_sync(unsigned mask, int vote);
template <class T>
T __shfl_sync(unsigned mask, T value, int lane);
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lanes);
template <class T, class Value>
T atomicAdd(T* address, Value value);
template <class T, class Value>
T atomicOr(T* address, Value value);
int __ffs(int bits);
int __popc(unsigned bits);
float __expf(float x);

}  // namespace pyshard::cuda
