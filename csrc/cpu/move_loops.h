// The loops behind MoveKernels, written against an instruction set `Isa`, which provides:
//
//   kLanes, load_floats<T>, store_floats<T>   a vector of floats, from and to any float type
//   kStreams, stream_line, fence              a 64-byte store that bypasses the cache
//   kSquare<T>, transpose_square<T>           a small transpose in registers
//
// Each Isa has internal linkage, and so has everything here that is instantiated with it.
#pragma once

#include "cpu/row_loops.h"
#include "cpu/transpose_loops.h"

namespace pyshard::cpu {

template <class Isa>
MoveKernels select_move(DType src_type, DType dst_type) {
  MoveKernels kernels{};
  visit_pair(src_type, dst_type, [&](auto from, auto to) {
    kernels.row = move_row<Isa, decltype(from), decltype(to)>;
    kernels.transpose = transpose<Isa, decltype(from), decltype(to)>;
  });
  return kernels;
}

}  // namespace pyshard::cpu
