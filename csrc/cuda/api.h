// All that the rest of the extension knows of CUDA. A build without it links stub.cpp.
#pragma once

#include <string>
#include <vector>

#include "core/block.h"
#include "core/update.h"

namespace pyshard::cuda {

struct Stream {
  int device;
  uintptr_t handle;
};

// The toolkit's version, such as 13000, or 0 in a build without CUDA.
int build_version();

// Empty where there is no driver.
std::vector<std::string> device_names();

// Each queues its work and returns. None allocates or waits, so a CUDA graph can capture them.
void move(const Batch& batch, Stream stream);
void update(const Update& update, Stream stream);
void draw(const Draw& draw, Stream stream);

// These run a kernel's per-thread code on host memory, one thread at a time, in every build.
void emulate_move(const Batch& batch);
void emulate_update(const Update& update);

}  // namespace pyshard::cuda
