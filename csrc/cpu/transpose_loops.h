// Transposing. `Isa` is described in move_loops.h.
#pragma once

#include "cpu/row_loops.h"

namespace pyshard::cpu {

// dst[r][c] = src[c][r], within the cache.
template <class Isa, class T>
PYSHARD_INLINE void transpose_patch(char* dst, int64_t dst_stride, const char* src,
                                    int64_t src_stride, int64_t rows, int64_t columns) {
  constexpr int64_t kSize = sizeof(T), kSquare = Isa::template kSquare<T>;
  const int64_t whole_rows = rows - rows % kSquare, whole_columns = columns - columns % kSquare;
  for (int64_t c = 0; c < whole_columns; c += kSquare) {
    for (int64_t r = 0; r < whole_rows; r += kSquare) {
      Isa::template transpose_square<T>(dst + r * dst_stride + c * kSize, dst_stride,
                                        src + c * src_stride + r * kSize, src_stride);
    }
  }
  for (int64_t c = whole_rows == rows ? whole_columns : 0; c < columns; ++c) {
    for (int64_t r = c < whole_columns ? whole_rows : 0; r < rows; ++r) {
      store(dst + r * dst_stride + c * kSize, load<T>(src + c * src_stride + r * kSize));
    }
  }
}

// Fetches runs of memory that lie `stride` apart into the second-level cache, a few lines at a
// time, in address order. They are too short and too many for the hardware to foresee.
struct Prefetcher {
  const char* run;
  int64_t stride, run_bytes, offset = 0;

  PYSHARD_INLINE void fetch(int lines) {
    for (int i = 0; i < lines; ++i) __builtin_prefetch(run + offset + i * kLine, 0, 2);
    offset += lines * kLine;
    if (offset >= run_bytes) {
      offset = 0;
      run += stride;
    }
  }
};

// Moves one band of columns. A patch of it, one source line high, is transposed in the first-level
// cache and written out at once. Each patch also fetches its share of the next band, half while it
// is read and half while it is written, so that the memory is never idle.
template <class Isa, class S, class D>
class Band {
 public:
  Band(const Transposition& whole, int64_t column)
      : dst_(whole.dst + column * kDstSize),
        src_(whole.src + column * whole.src_stride),
        dst_stride_(whole.dst_stride),
        src_stride_(whole.src_stride),
        rows_(whole.rows),
        is_first_(column == 0) {
    const uintptr_t starts = reinterpret_cast<uintptr_t>(dst_) | dst_stride_;
    streams_ = whole.stream && starts % kDstSize == 0;
    shifts_ = streams_ && starts % kLine != 0;
    width_ = min_of(shifts_ ? kBand + kPerLine : kBand, whole.columns - column);
    is_one_run_ = whole.columns <= kBand && dst_stride_ == whole.columns * kDstSize;
    const bool is_last = column + width_ == whole.columns;
    const char* next = is_last ? whole.src + rows_ * kSrcSize : src_ + width_ * src_stride_;
    next_ = {next, src_stride_, rows_ * kSrcSize};
  }

  PYSHARD_INLINE void move() {
    alignas(kLine) char patch[kPatchRows * kPatchStride];
    for (int64_t row = 0; row < rows_; row += kPatchRows) {
      const int64_t height = min_of(kPatchRows, rows_ - row);
      const char* src = src_ + row * kSrcSize;
      char* dst = dst_ + row * dst_stride_;
      if (is_one_run_) {
        read(patch, width_ * kSrcSize, src, height, kStep);
        move_row<Isa, S, D>(dst, patch, height * width_, streams_);
        continue;
      }
      read(patch, kPatchStride, src, height, kStep / 2);
      for (int64_t r = 0; r < height; ++r) {
        next_.fetch(kBand / 2 / kPatchRows);
        write(dst + r * dst_stride_, patch + r * kPatchStride);
      }
    }
  }

 private:
  static constexpr int64_t kSrcSize = sizeof(S), kDstSize = sizeof(D);
  static constexpr int64_t kPatchRows = kLine / kSrcSize, kPerLine = kLine / kDstSize;
  static constexpr int64_t kPatchStride = (kBand + kPerLine) * kSrcSize;
  static constexpr int kStep = 8;  // Columns between two rounds of fetching: whole squares.

  PYSHARD_INLINE void read(char* patch, int64_t patch_stride, const char* src, int64_t height,
                           int lines_per_step) {
    int64_t c = 0;
    for (; height == kPatchRows && c + kStep <= width_; c += kStep) {
      const char* from = src + c * src_stride_;
      if (c < kBand) next_.fetch(lines_per_step);
      for (int i = 0; i < kStep; ++i) __builtin_prefetch(from + i * src_stride_ + 2 * kLine);
      transpose_patch<Isa, S>(patch + c * kSrcSize, patch_stride, from, src_stride_, kPatchRows,
                              kStep);
    }
    if (c < width_) {
      transpose_patch<Isa, S>(patch + c * kSrcSize, patch_stride, src + c * src_stride_,
                              src_stride_, height, width_ - c);
    }
  }

  // Only whole lines can be streamed. Where a row starts inside one, its part of the band is
  // shifted to where its lines start, and the patch is a line wider to allow for that.
  PYSHARD_INLINE void write(char* dst, const char* row) const {
    const int64_t shift = shifts_ ? -reinterpret_cast<uintptr_t>(dst) % kLine / kDstSize : 0;
    const int64_t end = min_of(kBand + shift, width_);
    if (is_first_ && shift > 0) move_cached<Isa, S, D>(dst, row, min_of(shift, end));
    dst += shift * kDstSize;
    row += shift * kSrcSize;
    if (streams_ && end - shift == kBand) return move_streamed<Isa, S, D>(dst, row, kBand);
    if (!streams_) {  // A cached store must read its line first, so fetch the next patch's.
      for (int64_t byte = 0; byte < end * kDstSize; byte += kLine) {
        __builtin_prefetch(dst + kPatchRows * dst_stride_ + byte, 1);
      }
    }
    if (shift < end) move_row<Isa, S, D>(dst, row, end - shift, streams_);
  }

  char* const dst_;
  const char* const src_;
  const int64_t dst_stride_, src_stride_, rows_;
  const bool is_first_;
  bool streams_, shifts_;
  bool is_one_run_;  // The target's rows are short, and follow one another with no gap.
  int64_t width_;
  Prefetcher next_;
};

template <class Isa, class S, class D>
void transpose(const Transposition& whole) {
  for (int64_t column = whole.begin; column < whole.end; column += kBand) {
    Band<Isa, S, D>(whole, column).move();
  }
}

}  // namespace pyshard::cpu
