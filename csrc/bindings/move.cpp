#include "cpu/move.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <tuple>

#include "bindings/module.h"
#include "bindings/view.h"
#include "cpu/threads.h"
#include "cuda/api.h"

namespace pyshard {
namespace {

// Source, first class, one past the last, target, first class in the target.
using Run = std::tuple<size_t, int64_t, int64_t, size_t, int64_t>;

// Adds `classes` of `source` to the batch, to land in `target` from class `offset` on.
void add_region(Batch& batch, const View& source, int64_t start, Axis classes, const View& target,
                int64_t offset) {
  require(source.dtype == batch.src_type && target.dtype == batch.dst_type, "mixed dtypes");
  require(target.writable, "the target is read-only");
  require(std::equal(source.shape.begin() + 1, source.shape.end(), target.shape.begin() + 1,
                     target.shape.end()),
          "mixed widths");
  require(offset >= 0 && offset <= target.shape[0] - classes.size, "a run leaves its target");
  Region region{source.data + start * source.strides[0],
                target.data + offset * target.strides[0],
                {{classes.size, source.strides[0], target.strides[0], classes.index}}};
  for (size_t i = 1; i < source.shape.size(); ++i) {
    region.axes.push_back({source.shape[i], source.strides[i], target.strides[i]});
  }
  batch.regions.push_back(std::move(region));
}

void execute(const Batch& batch, int device, uintptr_t stream, std::optional<int> threads) {
  const cpu::Kernels* kernels = host_kernels();
  const int limit = threads ? *threads : cpu::thread_limit();
  const py::gil_scoped_release released;
  if (device != kHost) {
    cuda::move(batch, {device, stream});
  } else if (kernels) {
    cpu::move(batch, *kernels, limit);
  } else {
    cuda::emulate_move(batch);
  }
}

void move(const std::vector<const View*>& sources, const std::vector<const View*>& targets,
          const std::vector<Run>& runs, uintptr_t stream, std::optional<int> threads) {
  std::optional<Batch> batch;
  int device = kHost;
  for (const auto& [from, start, stop, to, offset] : runs) {
    const View *source = sources.at(from), *target = targets.at(to);
    require(source && target, "a view is None");
    if (!batch) {
      batch = Batch{source->dtype, target->dtype, {}};
      device = target->device;
    }
    require(source->device == device && target->device == device, "mixed devices");
    require(0 <= start && start <= stop && stop <= source->shape[0], "a run leaves its source");
    add_region(*batch, *source, start, {stop - start}, *target, offset);
  }
  if (batch) execute(*batch, device, stream, threads);
}

void gather(const View& source, const View& index, const View& target, uintptr_t stream,
            std::optional<int> threads) {
  const int64_t* rows = checked_index(index, source);
  require(source.device == target.device, "mixed devices");
  Batch batch{source.dtype, target.dtype, {}};
  add_region(batch, source, 0, {index.shape[0], 0, 0, rows}, target, 0);
  execute(batch, source.device, stream, threads);
}

}  // namespace

void bind_move(py::module_& module) {
  using py::arg;
  module.def("move", move, arg("sources"), arg("targets"), arg("runs"), arg("stream") = 0,
             arg("threads") = py::none());
  module.def("gather", gather, arg("source"), arg("index"), arg("target"), arg("stream") = 0,
             arg("threads") = py::none());
}

}  // namespace pyshard
