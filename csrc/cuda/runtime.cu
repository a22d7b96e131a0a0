#include "cuda/runtime.cuh"

namespace pyshard::cuda {
namespace {

// Built for the same architectures as the others, so it loads only where they do.
__global__ void probe_kernel() {}

[[noreturn]] void refuse() { throw std::runtime_error("this build does not use NVRTC"); }

}  // namespace

Build build() {
  Build result{CUDART_VERSION, {}, ""};
  for (const int architecture : {__CUDA_ARCH_LIST__}) {
    result.architectures.push_back(architecture / 10);
  }
  return result;
}

std::vector<std::string> device_names() {
  int count = 0;
  check(cudaGetDeviceCount(&count));
  std::vector<std::string> names;
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, device));
    names.emplace_back(properties.name);
  }
  return names;
}

void probe(int device) {
  const DeviceGuard guard(device);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe_kernel));
}

int load_nvrtc(const std::string&) { refuse(); }
std::vector<std::pair<std::string, size_t>> load_all_kernels(int) { refuse(); }

void run(const Op& op, Stream stream) {
  std::visit([&](const auto& each) { launch(each, stream); }, op);
}

}  // namespace pyshard::cuda
