// Needs what our kernels need, so that a toolkit that cannot build them is left out in time.
#include <cuda_runtime.h>

#include <cmath>
#include <functional>
#include <string>

__global__ void store(const __grid_constant__ float value, float* out) { *out = value; }

int main() {
  store<<<1, 1>>>(1.0f, nullptr);
  return std::string(cudaGetErrorString(cudaGetLastError())).empty();
}
