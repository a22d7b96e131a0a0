// Loading and launching kernels through CUDA's driver API. Each call works in the device's primary
// context, which the frameworks use too, and leaves the thread's current context as it was.
#pragma once

#include <string>
#include <vector>

#include "cuda/api.h"

namespace pyshard::cuda::driver {

// A kernel on one device. It stays loaded until the process ends.
struct Function {
  void* context;
  void* handle;
};

std::vector<std::string> device_names();

// Such as 90.
int compute_capability(int device);

Function load(int device, const std::string& image, const std::string& symbol);

void launch(Function function, unsigned blocks, unsigned threads, uintptr_t stream,
            const void* argument);

}  // namespace pyshard::cuda::driver
