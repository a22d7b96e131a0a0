#pragma once

#include <initializer_list>

#include "bindings/view.h"

namespace pyshard {

// The fields of one of pyshard/head/passes.py's records, by name, with views for its arrays.
//
// Every array is checked to be compact, on the queue's device, and of the type and shape asked for.
class Arguments {
 public:
  using Shape = std::initializer_list<int64_t>;

  Arguments(const py::dict& fields, int device) : fields_(fields), device_(device) {}

  template <class T>
  T get(const char* name) const {
    return fields_[name].cast<T>();
  }
  bool has(const char* name) const { return !fields_[name].is_none(); }

  int64_t length(const char* name, size_t axis = 0) const;
  Scalar scalar(const char* name) const { return view(name).dtype.scalar; }

  char* floats(const char* name, Scalar scalar, Shape shape) const;
  int64_t* integers(const char* name, int64_t count) const;
  uint8_t* bytes(const char* name, int64_t count) const;
  // Integers in [low, high). On a device their range is the caller's responsibility, because
  // checking it would make the host wait.
  const int64_t* indices(const char* name, int64_t count, int64_t low, int64_t high) const;

  bool is_on_host() const { return device_ == kHost; }

 private:
  const View& view(const char* name) const;
  char* checked(const char* name, bool has_type, Shape shape) const;

  const py::dict& fields_;
  const int device_;
};

}  // namespace pyshard
