// The inner loops, built once for each instruction set and chosen at run time.
#pragma once

#include <string_view>
#include <vector>

#include "core/pass.h"

namespace pyshard::cpu {

constexpr int64_t kLine = 64;  // Bytes in a cache line.

// Copies or converts `count` adjacent elements. With `stream`, the stores bypass the cache, and
// `Kernels::fence` must follow before another thread reads them.
using RowKernel = void (*)(char* dst, const char* src, int64_t count, bool stream);

// dst[r][c] = src[c][r]. The strides are those of the first index, in bytes.
using TransposeKernel = void (*)(char* dst, int64_t dst_stride, const char* src, int64_t src_stride,
                                 int64_t rows, int64_t columns);

struct MoveKernels {
  RowKernel row;
  TransposeKernel transpose;  // Keeps the source's type.
};

struct Kernels {
  const char* name;
  MoveKernels (*move)(DType src_type, DType dst_type);
  void (*fence)();
  void (*run)(const Pass&, int64_t begin, int64_t end);  // A range of the pass's items.
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels;

// The sets that this processor can run, the preferred one first.
std::vector<const Kernels*> supported_kernels();

// The set in use. Only tests and benchmarks select another than the preferred one.
const Kernels& selected_kernels();
void select_kernels(std::string_view name);

}  // namespace pyshard::cpu
