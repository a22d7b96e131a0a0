#include "bindings/arguments.h"

#include <algorithm>
#include <unordered_map>

namespace pyshard {
namespace {

void require_of(const char* name, bool condition, const char* fault) {
  if (!condition) throw std::invalid_argument(std::string(name) + " " + fault);
}

bool is_empty(const View& view) { return std::count(view.shape.begin(), view.shape.end(), 0); }

bool is_compact(const View& view) {
  if (is_empty(view)) return true;
  int64_t bytes = view.dtype.size;
  for (size_t axis = view.shape.size(); axis-- > 0; bytes *= view.shape[axis]) {
    if (view.shape[axis] != 1 && view.strides[axis] != bytes) return false;
  }
  return reinterpret_cast<uintptr_t>(view.data) % view.dtype.size == 0;
}

bool has_shape(const View& view, Arguments::Shape shape) {
  const auto begin = view.shape.begin(), end = view.shape.end();
  if (shape.size() == 0) return std::all_of(begin, end, [](int64_t size) { return size == 1; });
  return std::equal(shape.begin(), shape.end(), begin, end);
}

// Python finds an attribute much faster by an interned name. The GIL guards the table.
py::handle interned(const char* literal) {
  static std::unordered_map<const char*, PyObject*> names;
  PyObject*& name = names[literal];
  if (!name) name = PyUnicode_InternFromString(literal);
  return name;
}

}  // namespace

Arguments::Arguments(py::object record, const Framework& framework)
    : record_(std::move(record)), framework_(framework) {}

py::object Arguments::field(const char* name) const { return record_.attr(interned(name)); }

const Arguments& Arguments::nested(const char* name) const {
  return nested_.emplace_back(field(name), framework_);
}

const View& Arguments::view(const char* name) const {
  for (const auto& [known, view] : views_) {
    if (known == name) return view;
  }
  const py::object array = field(name);
  require_of(name, !array.is_none(), "is None");
  const py::capsule capsule = framework_.to_dlpack(array);
  if (!framework_.is_torch) {
    return views_.emplace_back(name, View::of_dlpack(capsule, kAxesAsTheyAre)).second;
  }
  const py::object storage = array.attr(interned("untyped_storage"))();
  return views_.emplace_back(name, View::of_torch(capsule, storage, kAxesAsTheyAre)).second;
}

int64_t Arguments::length(const char* name, size_t axis) const {
  const View& array = view(name);
  require_of(name, axis < array.shape.size(), "has too few dimensions");
  return array.shape[axis];
}

char* Arguments::checked(const char* name, bool has_type, Shape shape) const {
  const View& array = view(name);
  require_of(name, has_type, "has the wrong dtype");
  require_of(name, has_shape(array, shape), "has the wrong shape");
  require_of(name, array.device == framework_.queue.device, "is on another device");
  require_of(name, array.writable, "is read-only");
  require_of(name, is_compact(array), "is not contiguous and aligned");
  // An empty array may have a null pointer, which would mean None.
  alignas(32) static char nothing;
  return is_empty(array) ? &nothing : array.data;
}

char* Arguments::floats(const char* name, Scalar type, Shape shape) const {
  return checked(name, type != Scalar::kOpaque && scalar(name) == type, shape);
}

char* Arguments::optional_floats(const char* name, Scalar type, Shape shape) const {
  return has(name) ? floats(name, type, shape) : nullptr;
}

float* Arguments::optional_float32(const char* name, Shape shape) const {
  return reinterpret_cast<float*>(optional_floats(name, Scalar::kFloat32, shape));
}

int64_t* Arguments::integers(const char* name, Shape shape) const {
  return reinterpret_cast<int64_t*>(checked(name, view(name).is_int64, shape));
}

int64_t* Arguments::optional_integers(const char* name, Shape shape) const {
  return has(name) ? integers(name, shape) : nullptr;
}

uint8_t* Arguments::bytes(const char* name, int64_t count) const {
  return reinterpret_cast<uint8_t*>(checked(name, view(name).dtype.size == 1, {count}));
}

void Arguments::require_range(const char* name, const int64_t* values, int64_t count, int64_t low,
                              int64_t high) const {
  if (!values || !is_on_host()) return;
  const auto is_in_range = [&](int64_t value) { return low <= value && value < high; };
  require_of(name, std::all_of(values, values + count, is_in_range), "is out of range");
}

}  // namespace pyshard
