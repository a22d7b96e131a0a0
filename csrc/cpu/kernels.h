// The inner loops, built once for each instruction set and chosen at run time.
#pragma once

#include <string_view>
#include <vector>

#include "core/op.h"

namespace pyshard::cpu {

constexpr int64_t kLine = 64;  // Bytes in a cache line.

// Copies or converts `count` adjacent elements. With `stream`, the stores bypass the cache, and
// `Kernels::fence` must follow before another thread reads them.
using RowKernel = void (*)(char* dst, const char* src, int64_t count, bool stream);

constexpr int64_t kBand = 128;  // Columns that are transposed together.

// dst[r][c] = src[c][r], for some columns of a block. Strides are the first index's, in bytes.
struct Transposition {
  char* dst;
  const char* src;
  int64_t dst_stride, src_stride;
  int64_t rows, columns;
  // Multiples of kBand, or the last column. Calls for adjacent ranges fill a row between
  // them, but may meet a few elements further on, where a cache line ends.
  int64_t begin, end;
  bool stream;
};

struct MoveKernels {
  RowKernel row;
  void (*transpose)(const Transposition&);
};

struct Kernels {
  const char* name;
  MoveKernels (*move)(DType src_type, DType dst_type);
  void (*fence)();
  void (*run)(const Op&, int64_t begin, int64_t end);  // A range of the op's items.
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels;

// The sets that this processor can run, the preferred one first.
std::vector<const Kernels*> supported_kernels();

// The set in use. Only tests and benchmarks select another than the preferred one.
const Kernels& selected_kernels();
void select_kernels(std::string_view name);

}  // namespace pyshard::cpu
