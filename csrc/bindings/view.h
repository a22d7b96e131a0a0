#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <climits>
#include <utility>
#include <vector>

#include "dispatch.h"

namespace pyshard {

namespace py = pybind11;

// The device of memory that is neither the host's nor CUDA's. A view of it is only for checks.
constexpr int kUnreachable = -2;
// In place of the class axis, for an array that need not have one.
constexpr int kAxesAsTheyAre = INT_MIN;

// An array of any framework, with its class axis first. It keeps the array's memory alive.
struct View {
  py::object owner;
  char* data;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // In bytes.
  DType dtype;
  int device;  // A CUDA ordinal, kHost or kUnreachable.
  bool writable;
  bool is_int64;

  static View of_numpy(const py::array& array, int axis);
  // Managed memory counts as `managed_device`'s, since a capsule need not name its GPU.
  static View of_dlpack(const py::capsule& capsule, int axis, int managed_device = kUnreachable);
  // A torch tensor's capsule, checked against the tensor's untyped storage.
  static View of_torch(const py::capsule& capsule, const py::object& storage, int axis);
  static View unreachable(uintptr_t address, std::vector<int64_t> shape,
                          std::vector<int64_t> strides, int itemsize, int axis);

  // The lowest address, and one past the highest. They are equal for an empty array.
  std::pair<uintptr_t, uintptr_t> extent() const;
};

// The entries of `index`, which select classes of `array`. On a device their range is the caller's
// responsibility, because checking it would make the host wait.
const int64_t* checked_index(const View& index, const View& array);

}  // namespace pyshard
