#include <pybind11/stl.h>

#include <algorithm>
#include <optional>

#include "bindings/module.h"
#include "bindings/view.h"

namespace pyshard {
namespace {

// A `pyshard.partition.Segment`, whose docstring explains the fields.
struct Segment {
  int64_t source, start, stop, target, offset;
};

// By position, which is several times as fast as by name or through pybind11's caster of tuples.
Segment read_segment(py::handle segment) {
  const auto field = [&](int position) {
    PyObject* item = PyTuple_GetItem(segment.ptr(), position);
    if (!item) throw py::error_already_set();
    return py::handle(item).cast<int64_t>();
  };
  return {field(0), field(1), field(2), field(3), field(4)};
}

// Adds `classes` of `source` to the batch, to land in `target` from class `offset` on.
void add_region(Batch& batch, const View& source, int64_t start, Axis classes, const View& target,
                int64_t offset) {
  require(source.dtype == batch.src_type && target.dtype == batch.dst_type, "mixed dtypes");
  require(target.device != kUnreachable, "the memory is neither the host's nor CUDA's");
  require(target.writable, "the target is read-only");
  require(std::equal(source.shape.begin() + 1, source.shape.end(), target.shape.begin() + 1,
                     target.shape.end()),
          "mixed widths");
  require(offset >= 0 && offset <= target.shape[0] - classes.size, "a segment leaves its target");
  Region region{
      source.data + start * source.strides[0], target.data + offset * target.strides[0], {}};
  region.axes.reserve(source.shape.size());
  region.axes.push_back({classes.size, source.strides[0], target.strides[0], classes.index});
  for (size_t i = 1; i < source.shape.size(); ++i) {
    region.axes.push_back({source.shape[i], source.strides[i], target.strides[i]});
  }
  batch.regions.push_back(std::move(region));
}

void move(const std::vector<const View*>& sources, const std::vector<const View*>& targets,
          const py::sequence& segments, const Queue& queue) {
  std::optional<Batch> batch;
  for (const py::handle each : segments) {
    const Segment segment = read_segment(each);
    const View *source = sources.at(segment.source), *target = targets.at(segment.target);
    require(source && target, "a view is None");
    require(source->device == queue.device && target->device == queue.device, "mixed devices");
    require(0 <= segment.start && segment.start <= segment.stop && segment.stop <= source->shape[0],
            "a segment leaves its source");
    if (!batch) batch = Batch{source->dtype, target->dtype, {}};
    add_region(*batch, *source, segment.start, {segment.stop - segment.start}, *target,
               segment.offset);
  }
  if (batch) submit(*batch, queue);
}

void gather(const View& source, const View& index, const View& target, const Queue& queue) {
  const int64_t* rows = checked_index(index, source);
  require(source.device == queue.device && target.device == queue.device, "mixed devices");
  Batch batch{source.dtype, target.dtype, {}};
  add_region(batch, source, 0, {index.shape[0], 0, 0, rows}, target, 0);
  submit(batch, queue);
}

}  // namespace

void bind_move(py::module_& module) {
  using py::arg;
  module.def("move", move, arg("sources"), arg("targets"), arg("segments"), arg("queue"));
  module.def("gather", gather, arg("source"), arg("index"), arg("target"), arg("queue"));
}

}  // namespace pyshard
