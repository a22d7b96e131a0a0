#include "cuda/runtime.cuh"
#include "cuda/update_threads.h"

namespace pyshard::cuda {
namespace {

constexpr int kBlock = 256;

__device__ int64_t thread_number() { return int64_t{blockIdx.x} * kBlock + threadIdx.x; }
__device__ int64_t thread_count() { return int64_t{gridDim.x} * kBlock; }

template <Rule kRule, class T, int N>
__global__ void __launch_bounds__(kBlock) update_kernel(const __grid_constant__ Update u) {
  for (int64_t i = thread_number() / kWarp; i < rows_to_visit(u); i += thread_count() / kWarp) {
    update_lane<kRule, T, N>(u, i, threadIdx.x % kWarp);
  }
}

template <class T>
__global__ void __launch_bounds__(kBlock) draw_kernel(const __grid_constant__ Draw d) {
  for (int64_t i = thread_number(); i < d.count; i += thread_count()) draw_element<T>(d, i);
}

}  // namespace

void update(const Update& u, Stream stream) {
  visit_update_grid(u, [&](auto rule, auto element, auto count) {
    launch(update_kernel<decltype(rule)::value, decltype(element), decltype(count)::value>,
           ceil_div(rows_to_visit(u), kBlock / kWarp), kBlock, stream, u);
  });
}

void draw(const Draw& d, Stream stream) {
  visit_draw(d, [&](auto element) {
    launch(draw_kernel<decltype(element)>, ceil_div(d.count, 4 * kBlock), kBlock, stream, d);
  });
}

}  // namespace pyshard::cuda
