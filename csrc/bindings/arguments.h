#pragma once

#include <initializer_list>
#include <list>

#include "bindings/view.h"

namespace pyshard {

// How a framework's arrays reach an op, and where that runs.
struct Framework {
  py::object to_dlpack;
  bool is_torch;  // Whose tensors may outlive their memory, and are checked against their storage.
  Queue queue;
};

// The fields of one of pyshard/head/ops.py's records, by name.
//
// Every array is checked to be compact, on the queue's device, and of the type and shape asked for.
// It stays alive as long as this does. A name must be a literal: its address stands for it.
class Arguments {
 public:
  using Shape = std::initializer_list<int64_t>;

  Arguments(py::object record, const Framework& framework);

  template <class T>
  T get(const char* name) const {
    return field(name).cast<T>();
  }
  bool has(const char* name) const { return !field(name).is_none(); }
  // Returns the arguments of the dataclass in this field.
  const Arguments& nested(const char* name) const;

  int64_t length(const char* name, size_t axis = 0) const;
  Scalar scalar(const char* name) const { return view(name).dtype.scalar; }

  // An empty shape is that of one number, with any axes. The optional ones are null for None.
  char* floats(const char* name, Scalar scalar, Shape shape) const;
  char* optional_floats(const char* name, Scalar scalar, Shape shape) const;
  float* optional_float32(const char* name, Shape shape) const;
  int64_t* integers(const char* name, Shape shape) const;
  int64_t* optional_integers(const char* name, Shape shape) const;
  uint8_t* bytes(const char* name, int64_t count) const;

  // For integers in [low, high). On a device their range is the caller's responsibility, because
  // checking it would make the host wait.
  void require_range(const char* name, const int64_t* values, int64_t count, int64_t low,
                     int64_t high) const;

  bool is_on_host() const { return framework_.queue.device == kHost; }

 private:
  py::object field(const char* name) const;
  const View& view(const char* name) const;
  char* checked(const char* name, bool has_type, Shape shape) const;

  const py::object record_;
  const Framework& framework_;
  mutable std::list<std::pair<const char*, View>> views_;
  mutable std::list<Arguments> nested_;
};

}  // namespace pyshard
