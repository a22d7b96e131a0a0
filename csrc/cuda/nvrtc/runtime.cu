#include "cuda/runtime.cuh"

namespace pyshard::cuda {
namespace {

// It includes the same headers as the others, so a compiler that refuses those fails here.
__global__ void probe_kernel(int) {}

}  // namespace

#ifndef __CUDACC_RTC__
Build build() { return {0, {}, PYSHARD_NO_CUDA_REASON, /*uses_nvrtc=*/true}; }

std::vector<std::string> device_names() { return driver::device_names(); }

void probe(int device) { PYSHARD_KERNEL(probe_kernel)->on(device); }

int load_nvrtc(const std::string& path) { return nvrtc::load(path); }

std::vector<std::pair<std::string, size_t>> load_all_kernels(int device) {
  std::vector<std::pair<std::string, size_t>> loaded;
  for (Kernel* kernel : Kernel::all()) {
    kernel->on(device);
    loaded.emplace_back(kernel->name(), kernel->argument_bytes());
  }
  return loaded;
}

void run(const Op& op, Stream stream) {
  std::visit([&](const auto& each) { launch(each, stream); }, op);
}
#endif

}  // namespace pyshard::cuda
