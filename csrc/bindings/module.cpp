#include "bindings/module.h"

#include <pybind11/stl.h>

#include "cpu/threads.h"
#include "cuda/api.h"

namespace pyshard {
namespace {

constexpr char kEmulator[] = "cuda-emulator";
const cpu::Kernels* selected = cpu::supported_kernels().front();

std::vector<std::string> backends() {
  std::vector<std::string> names;
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) names.emplace_back(kernels->name);
  names.emplace_back(kEmulator);
  return names;
}

void set_backend(const std::string& name) {
  const cpu::Kernels* found = nullptr;
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
    if (name == kernels->name) found = kernels;
  }
  require(found || name == kEmulator, "this processor has no such backend");
  selected = found;
}

}  // namespace

const cpu::Kernels* host_kernels() { return selected; }

}  // namespace pyshard

PYBIND11_MODULE(_C, module) {
  using namespace pyshard;
  bind_view(module);
  bind_move(module);
  bind_training(module);
  bind_file_io(module);
  module.def("backends", backends);
  module.def("backend", [] { return selected ? selected->name : kEmulator; });
  module.def("set_backend", set_backend);
  module.def("thread_limit", cpu::thread_limit);
  module.def("cuda_version", cuda::build_version);
  module.def("cuda_devices", cuda::device_names);
}
