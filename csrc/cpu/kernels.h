// The inner loops, built once for each instruction set and chosen at run time.
#pragma once

#include <vector>

#include "core/update.h"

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
  void (*update)(const Update&, int64_t begin, int64_t end);  // A range of `rows_to_visit`.
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels;

// The sets that this processor can run, the preferred one first.
std::vector<const Kernels*> supported_kernels();

}  // namespace pyshard::cpu
