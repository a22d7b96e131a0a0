#include "bindings/arguments.h"

#include <algorithm>

namespace pyshard {
namespace {

void require_of(const char* name, bool condition, const char* fault) {
  if (!condition) throw std::invalid_argument(std::string(name) + " " + fault);
}

bool is_compact(const View& view) {
  if (std::count(view.shape.begin(), view.shape.end(), 0)) return true;
  int64_t bytes = view.dtype.size;
  for (size_t axis = view.shape.size(); axis-- > 0; bytes *= view.shape[axis]) {
    if (view.shape[axis] != 1 && view.strides[axis] != bytes) return false;
  }
  return reinterpret_cast<uintptr_t>(view.data) % view.dtype.size == 0;
}

}  // namespace

const View& Arguments::view(const char* name) const {
  require_of(name, has(name), "is None");
  return fields_[name].cast<const View&>();
}

int64_t Arguments::length(const char* name, size_t axis) const {
  const View& array = view(name);
  require_of(name, axis < array.shape.size(), "has too few dimensions");
  return array.shape[axis];
}

char* Arguments::checked(const char* name, bool has_type, Shape shape) const {
  const View& array = view(name);
  require_of(name, has_type, "has the wrong dtype");
  require_of(name, std::equal(shape.begin(), shape.end(), array.shape.begin(), array.shape.end()),
             "has the wrong shape");
  require_of(name, array.device == device_, "is on another device");
  require_of(name, array.writable, "is read-only");
  require_of(name, is_compact(array), "is not contiguous and aligned");
  return array.data;
}

char* Arguments::floats(const char* name, Scalar type, Shape shape) const {
  return checked(name, type != Scalar::kOpaque && scalar(name) == type, shape);
}

int64_t* Arguments::integers(const char* name, int64_t count) const {
  return reinterpret_cast<int64_t*>(checked(name, view(name).is_int64, {count}));
}

uint8_t* Arguments::bytes(const char* name, int64_t count) const {
  return reinterpret_cast<uint8_t*>(checked(name, view(name).dtype.size == 1, {count}));
}

const int64_t* Arguments::indices(const char* name, int64_t count, int64_t low,
                                  int64_t high) const {
  const int64_t* values = integers(name, count);
  static const int64_t kNone = 0;
  if (count == 0) return &kNone;  // An empty array may have a null pointer, which would mean None.
  const auto is_in_range = [&](int64_t value) { return low <= value && value < high; };
  require_of(name, !is_on_host() || std::all_of(values, values + count, is_in_range),
             "is out of range");
  return values;
}

}  // namespace pyshard
