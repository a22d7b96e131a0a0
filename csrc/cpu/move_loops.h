// The loops behind MoveKernels, written against an instruction set `Isa`, which provides:
//
//   kLanes, load_floats<T>, store_floats<T>   a vector of floats, from and to any float type
//   kStreams, stream_line, fence              a 64-byte store that bypasses the cache
//   kSquare<T>, transpose_square<T>           a small transpose in registers
//
// Each Isa has internal linkage, and so has everything here that is instantiated with it.
#pragma once

#include "cpu/kernels.h"

namespace pyshard::cpu {

template <class Isa, class S, class D>
PYSHARD_INLINE void move_cached(char* dst, const char* src, int64_t count) {
  if constexpr (std::is_same_v<S, D>) {
    memcpy(dst, src, count * sizeof(S));
  } else {
    const int64_t whole = count - count % Isa::kLanes;
    for (int64_t i = 0; i < whole; i += Isa::kLanes) {
      Isa::template store_floats<D>(dst + i * sizeof(D),
                                    Isa::template load_floats<S>(src + i * sizeof(S)));
    }
    for (int64_t i = whole; i < count; ++i) {
      store(dst + i * sizeof(D), convert<D>(load<S>(src + i * sizeof(S))));
    }
  }
}

template <class Isa, class S, class D>
void move_row(char* dst, const char* src, int64_t count, [[maybe_unused]] bool stream) {
  if constexpr (Isa::kStreams) {
    constexpr bool kByVector = !std::is_same_v<S, D> && Isa::kLanes * sizeof(D) > kLine;
    constexpr int64_t kStep = kByVector ? Isa::kLanes : kLine / sizeof(D);
    const uintptr_t gap = -reinterpret_cast<uintptr_t>(dst) % kLine;
    if (stream && gap % sizeof(D) == 0 && count >= 4 * kStep) {
      int64_t i = gap / sizeof(D);
      move_cached<Isa, S, D>(dst, src, i);
      for (; i + kStep <= count; i += kStep) {
        if constexpr (std::is_same_v<S, D>) {
          Isa::stream_line(dst + i * sizeof(D), src + i * sizeof(S));
        } else {
          for (int64_t j = i; j < i + kStep; j += Isa::kLanes) {
            Isa::template store_floats<D, true>(dst + j * sizeof(D),
                                                Isa::template load_floats<S>(src + j * sizeof(S)));
          }
        }
      }
      dst += i * sizeof(D);
      src += i * sizeof(S);
      count -= i;
    }
  }
  move_cached<Isa, S, D>(dst, src, count);
}

// Works through bands of source rows, each wide enough to fill whole cache lines of the target.
// The runs are too short and too far apart for the hardware prefetcher, so each band fetches the
// next one.
template <class Isa, class T>
void transpose(char* dst, int64_t dst_stride, const char* src, int64_t src_stride, int64_t rows,
               int64_t columns) {
  constexpr int64_t kSize = sizeof(T), kSquare = Isa::template kSquare<T>;
  constexpr int64_t kBand = kLine / kSize;
  const int64_t whole_rows = rows - rows % kSquare, whole_columns = columns - columns % kSquare;
  for (int64_t band = 0; band < whole_columns; band += kBand) {
    const int64_t band_end = min_of(band + kBand, whole_columns);
    for (int64_t r = 0; r < whole_rows; r += kSquare) {
      if (r % kBand == 0) {
        for (int64_t c = band_end; c < min_of(band_end + kBand, columns); ++c) {
          __builtin_prefetch(src + c * src_stride + r * kSize, 0, 2);
        }
      }
      for (int64_t c = band; c < band_end; c += kSquare) {
        Isa::template transpose_square<T>(dst + r * dst_stride + c * kSize, dst_stride,
                                          src + c * src_stride + r * kSize, src_stride);
      }
    }
  }
  for (int64_t c = 0; c < columns; ++c) {
    for (int64_t r = c < whole_columns ? whole_rows : 0; r < rows; ++r) {
      store(dst + r * dst_stride + c * kSize, load<T>(src + c * src_stride + r * kSize));
    }
  }
}

template <class Isa>
MoveKernels select_move(DType src_type, DType dst_type) {
  MoveKernels kernels{};
  visit_pair(src_type, dst_type, [&](auto from, auto to) {
    kernels.row = move_row<Isa, decltype(from), decltype(to)>;
  });
  visit_pair(src_type, src_type,
             [&](auto word, auto) { kernels.transpose = transpose<Isa, decltype(word)>; });
  return kernels;
}

}  // namespace pyshard::cpu
