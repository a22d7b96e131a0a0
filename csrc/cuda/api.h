// All that the rest of the extension knows of CUDA. A build without it links stub.cpp.
#pragma once

#include <string>
#include <vector>

#include "core/block.h"

namespace pyshard::cuda {

struct Stream {
  int device;
  uintptr_t handle;
};

// The toolkit's version, such as 13000, or 0 in a build without CUDA.
int build_version();

// Empty where there is no driver.
std::vector<std::string> device_names();

// Queues the copy and returns. It neither allocates nor waits, so a CUDA graph can capture it.
void move(const Batch& batch, Stream stream);

// Runs the kernel's per-thread code on host memory, one thread after another. Every build has it.
void emulate_move(const Batch& batch);

}  // namespace pyshard::cuda
