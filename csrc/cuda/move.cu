#include "cuda/move_threads.h"
#include "cuda/runtime.cuh"

namespace pyshard::cuda {
namespace {

template <class S, class D>
__global__ void __launch_bounds__(kThreads, 4) move_kernel(const __grid_constant__ MoveGrid grid) {
  __shared__ Square<S, D> square;
  for (int64_t t = blockIdx.x; t < grid.tiles; t += gridDim.x) {
    const Tile tile = locate(grid, t);
    before_barrier<S, D>(tile, threadIdx.x, square);
    if (!needs_barrier(tile)) continue;
    __syncthreads();
    drain_square<S, D>(tile, threadIdx.x, square);
    if (t + gridDim.x < grid.tiles) __syncthreads();
  }
}

}  // namespace

#ifndef __CUDACC_RTC__
void run(const Batch& batch, Stream stream) {
  for_each_grid(batch, [&](const MoveGrid& grid, auto from, auto to) {
    launch_kernel(PYSHARD_KERNEL(move_kernel<decltype(from), decltype(to)>), grid.tiles, kThreads,
                  stream, grid);
  });
}
#endif

}  // namespace pyshard::cuda
