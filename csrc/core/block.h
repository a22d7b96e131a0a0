// Regions, as callers describe a copy, and blocks, the simplified form that kernels take.
#pragma once

#ifndef __CUDACC_RTC__
#include <functional>
#include <vector>
#endif

#include "core/dtype.h"

namespace pyshard {

// One axis of a copy. Strides are in bytes, and may be negative or zero.
struct Axis {
  int64_t size = 1;
  int64_t src_stride = 0;
  int64_t dst_stride = 0;
  // If set, position i reads the source's position index[i].
  const int64_t* index = nullptr;

  PYSHARD_INLINE int64_t src_offset(int64_t i) const { return (index ? index[i] : i) * src_stride; }
  PYSHARD_INLINE int64_t dst_offset(int64_t i) const { return i * dst_stride; }
};

#ifndef __CUDACC_RTC__
struct Region {
  const char* src;
  char* dst;
  std::vector<Axis> axes;
};

// Regions that share their element types, and whose targets do not overlap anything.
struct Batch {
  DType src_type;
  DType dst_type;
  std::vector<Region> regions;
};
#endif

enum class Layout : uint8_t {
  kRows,        // Columns are adjacent on both sides.
  kTransposed,  // Rows are adjacent in the source, and columns in the target.
  kStrided,     // Anything else.
};

struct Block {
  const char* src;
  char* dst;
  Axis planes, rows, columns;
  Layout layout;

  int64_t elements() const { return planes.size * rows.size * columns.size; }
};

#ifndef __CUDACC_RTC__
using BlockSink = std::function<void(DType src_type, DType dst_type, const std::vector<Block>&)>;

// Reduces a batch to three-dimensional blocks, and hands them over in groups of at most `limit`.
// The types that the sink receives are 1, 2, 4, 8 or 16 bytes wide.
void simplify(const Batch& batch, size_t limit, const BlockSink& sink);
#endif

}  // namespace pyshard
