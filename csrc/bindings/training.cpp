#include <pybind11/stl.h>

#include <algorithm>
#include <array>

#include "bindings/module.h"
#include "bindings/view.h"
#include "cpu/threads.h"
#include "cuda/api.h"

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
  require(!arrays.empty() && arrays.size() <= kAmsGrad && arrays[0], "no such rule");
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
  u.rule = static_cast<Rule>(arrays.size());
  u.scalar = scalar;
  for (size_t k = 0; k < kAmsGrad; ++k) {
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
  u.coefficients = bit_cast<Coefficients<double>>(numbers);
  const int64_t count = rows_to_visit(u);
  if (count == 0 || u.width == 0) return;

  const cpu::Kernels* kernels = host_kernels();
  const py::gil_scoped_release released;
  if (weight.device != kHost) return cuda::update(u, {weight.device, stream});
  if (!kernels) return cuda::emulate_update(u);
  cpu::parallel_for(count, cpu::threads_for(count * u.width * weight.dtype.size * u.rule, threads),
                    [&](int64_t begin, int64_t end) { kernels->update(u, begin, end); });
}

void draw(const View& out, int64_t first, uint64_t key, double parameter, uintptr_t stream,
          int threads) {
  require(out.writable && (out.dtype.scalar != Scalar::kOpaque || out.dtype.size == 1),
          "out must be a writable array of floats or booleans");
  const Draw d{out.data, require_compact(out), first, key, out.dtype.scalar, parameter};
  if (d.count == 0) return;
  const py::gil_scoped_release released;
  if (out.device != kHost) return cuda::draw(d, {out.device, stream});
  visit_draw(d, [&](auto element) {
    cpu::parallel_for(d.count, cpu::threads_for(4 * d.count, threads), [&](int64_t i, int64_t end) {
      for (const Draw own = d; i < end; ++i) draw_element<decltype(element)>(own, i);
    });
  });
}

}  // namespace

void bind_training(py::module_& module) {
  module.def("update", update);
  module.def("draw", draw);
}

}  // namespace pyshard
