// `Kernels::run`, for the instruction set of the including file.
#pragma once

#include "core/op.h"
#include "cpu/head_loops.h"
#include "cpu/sampling_loops.h"
#include "cpu/update_loops.h"

namespace pyshard::cpu {
namespace {

void run_op(const Op& op, int64_t begin, int64_t end) {
  std::visit([&](const auto& each) { run_range(each, begin, end); }, op);
}

}  // namespace
}  // namespace pyshard::cpu
