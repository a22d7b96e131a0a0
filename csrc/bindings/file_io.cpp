#include "cpu/file_io.h"

#include <pybind11/numpy.h>

#include <system_error>

#include "bindings/module.h"

namespace pyshard {
namespace {

namespace py = pybind11;
using Offsets = py::array_t<int64_t, py::array::c_style | py::array::forcecast>;

// The buffer divides evenly among the offsets.
cpu::Spans spans_of(const Offsets& offsets, const py::array& buffer) {
  require(buffer.flags() & py::array::c_style, "the buffer is not contiguous");
  const int64_t count = offsets.size(), length = count ? buffer.nbytes() / count : 0;
  require(count * length == buffer.nbytes(), "the buffer does not divide among the offsets");
  return {offsets.data(), count, length};
}

bool read_spans(int fd, const Offsets& offsets, py::array buffer) {
  const cpu::Spans spans = spans_of(offsets, buffer);
  auto* bytes = static_cast<char*>(buffer.mutable_data());
  const py::gil_scoped_release released;
  return cpu::read_spans(fd, spans, bytes);
}

void write_spans(int fd, const Offsets& offsets, const py::array& buffer) {
  const cpu::Spans spans = spans_of(offsets, buffer);
  const auto* bytes = static_cast<const char*>(buffer.data());
  const py::gil_scoped_release released;
  cpu::write_spans(fd, spans, bytes);
}

}  // namespace

void bind_file_io(py::module_& module) {
  using py::arg;
  module.def("read_spans", read_spans, arg("fd"), arg("offsets"), arg("buffer").noconvert());
  module.def("write_spans", write_spans, arg("fd"), arg("offsets"), arg("buffer").noconvert());
  module.def("start_writeback", cpu::start_writeback, py::call_guard<py::gil_scoped_release>());
  py::register_local_exception_translator([](std::exception_ptr exception) {
    try {
      if (exception) std::rethrow_exception(exception);
    } catch (const std::system_error& error) {
      errno = error.code().value();
      PyErr_SetFromErrno(PyExc_OSError);
    }
  });
}

}  // namespace pyshard
