// The Python layer validates arguments and words the errors. The checks in the bindings are only
// there to keep memory safe whatever it passes.
#pragma once

#include <pybind11/pybind11.h>

#include "cpu/kernels.h"

namespace pyshard {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// What runs on host memory: a set of CPU kernels, or the CUDA emulator if null.
const cpu::Kernels* host_kernels();

void bind_view(pybind11::module_& module);
void bind_move(pybind11::module_& module);
void bind_training(pybind11::module_& module);
void bind_file_io(pybind11::module_& module);

}  // namespace pyshard
