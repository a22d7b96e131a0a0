#include <pybind11/stl.h>

#include <algorithm>
#include <array>

#include "bindings/module.h"
#include "bindings/view.h"

namespace pyshard {
namespace {

// Returns the number of elements.
int64_t require_compact(const View& view) {
  if (std::count(view.shape.begin(), view.shape.end(), 0)) return 0;
  int64_t bytes = view.dtype.size;
  for (size_t axis = view.shape.size(); axis-- > 0; bytes *= view.shape[axis]) {
    require(view.shape[axis] == 1 || view.strides[axis] == bytes, "an array is not contiguous");
  }
  require(reinterpret_cast<uintptr_t>(view.data) % view.dtype.size == 0, "an array is misaligned");
  return bytes / view.dtype.size;
}

void update(const std::vector<const View*>& arrays, const View& gradient, const View* index,
            bool every_row, const std::array<double, 11>& numbers, uint64_t key,
            int64_t first_class, uintptr_t stream, int threads) {
  require(!arrays.empty() && arrays.size() <= kMaxArrays && arrays[0], "no such rule");
  const View& weight = *arrays[0];
  const Scalar scalar = weight.dtype.scalar;
  require(weight.shape.size() == 2 && gradient.shape.size() == 2, "an array is not a matrix");
  require(scalar != Scalar::kOpaque && scalar != Scalar::kFloat16, "unsupported dtype");
  require(gradient.dtype.scalar == (scalar == Scalar::kFloat64 ? scalar : Scalar::kFloat32) &&
              gradient.device == weight.device && gradient.shape[1] == weight.shape[1] &&
              gradient.shape[0] == (index ? index->shape.at(0) : weight.shape[0]),
          "the gradient does not fit the centres");
  require_compact(gradient);

  Update u{};
  u.rule = static_cast<Rule>(arrays.size() - 1);
  u.scalar = scalar;
  for (size_t k = 0; k < kMaxArrays; ++k) {
    const View* array = arrays[k < arrays.size() ? k : 0];
    require(array && array->writable && array->shape == weight.shape &&
                array->dtype == weight.dtype && array->device == weight.device,
            "the optimizer's state does not fit the centres");
    require_compact(*array);
    u.arrays[k] = array->data;
  }
  static const int64_t kNoRows = 0;  // An empty tensor has a null pointer, which would mean all.
  if (index) u.index = index->shape[0] ? checked_index(*index, weight) : &kNoRows;
  u.gradient = gradient.data;
  u.rows = weight.shape[0], u.sampled = gradient.shape[0], u.width = weight.shape[1];
  u.every_row = every_row, u.key = key, u.first_class = first_class;
  const auto& n = numbers;
  u.coefficients = {n[0], n[1], n[2], n[3], n[5], n[4], n[6], n[7], n[8], n[9], n[10]};
  submit(Pass(u), {weight.device, stream, threads});
}

void draw(const View& out, int64_t first, uint64_t key, double parameter, uintptr_t stream,
          int threads) {
  require(out.writable && (out.dtype.scalar != Scalar::kOpaque || out.dtype.size == 1),
          "out must be a writable array of floats or booleans");
  const Draw d{out.data, require_compact(out), first, key, out.dtype.scalar, parameter};
  submit(Pass(d), {out.device, stream, threads});
}

}  // namespace

void bind_training(py::module_& module) {
  module.def("update", update);
  module.def("draw", draw);
}

}  // namespace pyshard
