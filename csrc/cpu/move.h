#pragma once

#include "core/block.h"
#include "cpu/kernels.h"

namespace pyshard::cpu {

void move(const Batch& batch, const Kernels& kernels, int thread_limit);

}  // namespace pyshard::cpu
