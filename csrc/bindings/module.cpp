#include "bindings/module.h"

#include <pybind11/stl.h>

#include <optional>

#include "cpu/kernels.h"
#include "cpu/threads.h"
#include "cuda/api.h"

namespace pyshard {
namespace {

namespace py = pybind11;

void bind_queue(py::module_& module) {
  const auto make = [](int device, uintptr_t stream, std::optional<int> threads, bool openmp) {
    if (!threads) threads = device == kHost ? cpu::thread_limit() : 1;
    return Queue{device, stream, *threads, openmp};
  };
  py::class_<Queue>(module, "Queue")
      .def(py::init(make), py::arg("device") = kHost, py::arg("stream") = 0,
           py::arg("threads") = py::none(), py::arg("openmp") = false);
}

void bind_cpu(py::module_& module) {
  module.def("backends", [] {
    std::vector<std::string> names;
    for (const cpu::Kernels* kernels : cpu::supported_kernels()) names.emplace_back(kernels->name);
    return names;
  });
  module.def("backend", [] { return cpu::selected_kernels().name; });
  module.def("set_backend", cpu::select_kernels);
  module.def("thread_limit", cpu::thread_limit);
}

void bind_cuda(py::module_& module) {
  module.def("cuda_version", [] { return cuda::build().version; });
  module.def("cuda_architectures", [] { return cuda::build().architectures; });
  module.def("why_no_cuda", [] { return cuda::build().why_not; });
  module.def("cuda_devices", cuda::device_names);
  module.def("uses_nvrtc", [] { return cuda::build().uses_nvrtc; });
  module.def("load_nvrtc", cuda::load_nvrtc);
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("probe", cuda::probe, without_gil);
  module.def("load_all_kernels", cuda::load_all_kernels, without_gil);
}

}  // namespace
}  // namespace pyshard

PYBIND11_MODULE(_C, module) {
  using namespace pyshard;
  bind_view(module);
  bind_queue(module);
  bind_move(module);
  bind_ops(module);
  bind_file_io(module);
  bind_cpu(module);
  bind_cuda(module);
}
