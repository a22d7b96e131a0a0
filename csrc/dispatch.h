// The one place that decides between the processor and a GPU.
#pragma once

#include "core/block.h"
#include "core/op.h"

namespace pyshard {

constexpr int kHost = -1;

// Where work runs. On the host a call returns when it is done, and on a GPU when it is queued.
struct Queue {
  int device;        // A CUDA ordinal, or kHost.
  uintptr_t stream;  // For a GPU.
  int threads;       // For the host: at most this many.
  bool openmp;       // Whether they are the framework's OpenMP team, for an op.
};

void run(const Batch& batch, const Queue& queue);
void run(const Op& op, const Queue& queue);

}  // namespace pyshard
