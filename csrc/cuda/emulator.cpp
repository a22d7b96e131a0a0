// The kernels' grids as host loops. This proves their indexing without a GPU, not their speed.
#include "cuda/api.h"
#include "cuda/move_threads.h"
#include "cuda/update_threads.h"

namespace pyshard::cuda {

void emulate_move(const Batch& batch) {
  for_each_grid(batch, [](const MoveGrid& grid, auto from, auto to) {
    using S = decltype(from);
    using D = decltype(to);
    Square<S, D> square{};
    for (int64_t t = 0; t < grid.tiles; ++t) {
      const Tile tile = locate(grid, t);
      for (int thread = 0; thread < kThreads; ++thread) before_barrier<S, D>(tile, thread, square);
      if (!needs_barrier(tile)) continue;
      for (int thread = 0; thread < kThreads; ++thread) after_barrier<S, D>(tile, thread, square);
    }
  });
}

void emulate_update(const Update& u) {
  visit_update_grid(u, [&](auto rule, auto element, auto count) {
    for (int64_t i = 0; i < rows_to_visit(u) * kWarp; ++i) {
      update_lane<decltype(rule)::value, decltype(element), decltype(count)::value>(u, i / kWarp,
                                                                                    i % kWarp);
    }
  });
}

}  // namespace pyshard::cuda
