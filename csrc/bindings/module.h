// The Python layer validates arguments and words the errors. The checks in the bindings are only
// there to keep memory safe whatever it passes.
#pragma once

#include <pybind11/pybind11.h>

#include "dispatch.h"

namespace pyshard {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Lets other Python threads run meanwhile.
template <class Work>
void submit(const Work& work, const Queue& queue) {
  const pybind11::gil_scoped_release released;
  run(work, queue);
}

void bind_view(pybind11::module_& module);
void bind_move(pybind11::module_& module);
void bind_ops(pybind11::module_& module);
void bind_file_io(pybind11::module_& module);

}  // namespace pyshard
