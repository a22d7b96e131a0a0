// All that the rest of the extension knows of CUDA. A build without it links stub.cpp.
#pragma once

#include <string>
#include <vector>

#include "core/block.h"
#include "core/pass.h"

namespace pyshard::cuda {

struct Stream {
  int device;
  uintptr_t handle;
};

struct Build {
  int version;                     // The toolkit's, such as 13000, or 0 in a build without CUDA.
  std::vector<int> architectures;  // Such as 80 and 90.
  std::string why_not;             // In a build without CUDA.
};

Build build();

// Throws CUDA's error where there is no driver that fits the build.
std::vector<std::string> device_names();

// Loads a kernel onto the device, and throws CUDA's error if its driver or card will not take it.
void probe(int device);

// Each queues its work and returns. None allocates or waits, so a CUDA graph can capture them.
void run(const Batch& batch, Stream stream);
void run(const Pass& pass, Stream stream);

}  // namespace pyshard::cuda
