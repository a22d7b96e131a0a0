// All that the rest of the extension knows of CUDA. runtime.cu implements it for nvcc,
// nvrtc/runtime.cu for NVRTC, and stub.cpp for a build without CUDA.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/block.h"
#include "core/op.h"

namespace pyshard::cuda {

// Drivers before r530 allow no more.
constexpr size_t kMaxArgumentBytes = 4096;

struct Stream {
  int device;
  uintptr_t handle;
};

struct Build {
  int version;                     // The toolkit's, such as 13000, or 0 in a build without nvcc.
  std::vector<int> architectures;  // Such as 80 and 90.
  std::string why_not;             // In a build without nvcc.
  bool uses_nvrtc = false;
};

Build build();

// Throws CUDA's error where there is no driver that fits the build.
std::vector<std::string> device_names();

// Loads a kernel onto the device, and throws CUDA's error if its driver or card will not take it.
void probe(int device);

// In a build that uses NVRTC, this must come before `probe` and `run`. Returns the library's
// version, such as 12090. The first library that loads is kept.
int load_nvrtc(const std::string& path);

// For checks: compiles every kernel that such a build can launch, and loads it onto the device.
// Returns each one's name in C++, and the size of its argument on the host.
std::vector<std::pair<std::string, size_t>> load_all_kernels(int device);

// Each queues its work and returns. Once its kernel is loaded, none allocates or waits, so a CUDA
// graph can capture them.
void run(const Batch& batch, Stream stream);
void run(const Op& op, Stream stream);

}  // namespace pyshard::cuda
