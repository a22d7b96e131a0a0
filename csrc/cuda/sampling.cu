// The passes that draw random numbers.
#include "cuda/runtime.cuh"

namespace pyshard::cuda {
namespace {

constexpr int kBlock = 256;

template <class T>
__global__ void __launch_bounds__(kBlock) draw_kernel(const __grid_constant__ Draw d) {
  for (int64_t i = thread_number(); i < d.count; i += thread_count()) draw_element<T>(d, i);
}

}  // namespace

void launch(const Draw& d, Stream stream) {
  visit_draw(d, [&](auto element) {
    launch_kernel(draw_kernel<decltype(element)>, ceil_div(d.count, 4 * kBlock), kBlock, stream, d);
  });
}

}  // namespace pyshard::cuda
