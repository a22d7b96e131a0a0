// What one thread does with its tile.
#pragma once

#include "cuda/move_grid.h"
#include "cuda/pack.h"

namespace pyshard::cuda {

struct Slot {
  int64_t row, column;
};

PYSHARD_INLINE Slot slot_of(const Tile& tile, int slot) {
  const int shift = tile.of.width_log2;
  return {tile.down * (kThreads * kPacksPerThread >> shift) + (slot >> shift),
          (tile.across << shift) + (slot & ((1 << shift) - 1))};
}

// Packs follow the target's alignment, so all but a row's ends are whole stores. A source that is
// out of step is read by element, which the L1 cache turns back into whole lines. Every load is
// issued before the first store, to keep enough bytes in flight.
template <class S, class D>
PYSHARD_INLINE void move_rows(const Tile& tile, int thread) {
  constexpr int N = kPack<S, D>;
  const Block& block = tile.of.block;
  Pack<S, N> packs[kPacksPerThread];
  char* targets[kPacksPerThread];
#pragma unroll
  for (int k = 0; k < kPacksPerThread; ++k) {
    targets[k] = nullptr;
    const Slot slot = slot_of(tile, thread + k * kThreads);
    if (slot.row >= block.rows.size) continue;
    const char* src = tile.src + block.rows.src_offset(slot.row);
    char* dst = tile.dst + block.rows.dst_offset(slot.row);
    const int64_t first = slot.column * N - reinterpret_cast<uintptr_t>(dst) / sizeof(D) % N;
    if (first >= 0 && first + N <= block.columns.size) {
      src += first * sizeof(S);
      targets[k] = dst + first * sizeof(D);
      if (is_aligned(src, sizeof packs[k])) {
        packs[k] = load_pack<S, N>(src);
      } else {
#pragma unroll
        for (int i = 0; i < N; ++i) packs[k].at[i] = load<S>(src + i * sizeof(S));
      }
    } else {
#pragma unroll 1
      for (int64_t c = first < 0 ? 0 : first; c < min_of(first + N, block.columns.size); ++c) {
        store(dst + c * sizeof(D), convert<D>(load<S>(src + c * sizeof(S))));
      }
    }
  }
#pragma unroll
  for (int k = 0; k < kPacksPerThread; ++k) {
    if (!targets[k]) continue;
    Pack<D, N> converted;
#pragma unroll
    for (int i = 0; i < N; ++i) converted.at[i] = convert<D>(packs[k].at[i]);
    store_pack(targets[k], converted);
  }
}

template <class S, class D>
PYSHARD_INLINE void move_strided(const Tile& tile, int thread) {
  const Block& block = tile.of.block;
#pragma unroll 1
  for (int k = 0; k < kPacksPerThread; ++k) {
    const auto [r, c] = slot_of(tile, thread + k * kThreads);
    if (r >= block.rows.size || c >= block.columns.size) continue;
    const S value = load<S>(tile.src + block.rows.src_offset(r) + block.columns.src_offset(c));
    store(tile.dst + block.rows.dst_offset(r) + block.columns.dst_offset(c), convert<D>(value));
  }
}

// A transposed tile in shared memory. The padding spreads a column over the banks.
template <class S, class D>
struct Square {
  D at[kSide<S, D>][kSide<S, D> + (sizeof(D) < 4 ? 4 / sizeof(D) : 1)];
};

// The rows and columns of a transposed tile that lie inside its block.
template <int kSize>
struct Extent {
  int rows, columns;

  PYSHARD_INLINE explicit Extent(const Tile& tile)
      : rows(min_of<int64_t>(kSize, tile.of.block.rows.size - tile.down * kSize)),
        columns(min_of<int64_t>(kSize, tile.of.block.columns.size - tile.across * kSize)) {}
};

template <class S, class D, int N>
PYSHARD_INLINE void fill_square(const Tile& tile, int thread, Square<S, D>& square) {
  constexpr int kSize = kSide<S, D>, kAlong = kSize / N, kStep = kThreads / kAlong;
  const Extent<kSize> extent(tile);
  const int r = thread % kAlong * N, c = thread / kAlong;
  if (r >= extent.rows) return;
  const int64_t stride = tile.of.block.columns.src_stride;
  const char* src =
      tile.src + (tile.down * kSize + r) * sizeof(S) + (tile.across * kSize + c) * stride;
  Pack<S, N> packs[kSize / kStep] = {};
#pragma unroll
  for (int k = 0; k < kSize / kStep; ++k) {
    if (c + k * kStep < extent.columns) packs[k] = load_pack<S, N>(src + k * kStep * stride);
  }
#pragma unroll
  for (int k = 0; k < kSize / kStep; ++k) {
#pragma unroll
    for (int i = 0; i < N; ++i) square.at[r + i][c + k * kStep] = convert<D>(packs[k].at[i]);
  }
}

template <class S, class D, int N>
PYSHARD_INLINE void drain_square(const Tile& tile, int thread, const Square<S, D>& square) {
  constexpr int kSize = kSide<S, D>, kAlong = kSize / N, kStep = kThreads / kAlong;
  const Extent<kSize> extent(tile);
  const int c = thread % kAlong * N, r = thread / kAlong;
  if (c >= extent.columns) return;
  const int64_t stride = tile.of.block.rows.dst_stride;
  char* dst = tile.dst + (tile.down * kSize + r) * stride + (tile.across * kSize + c) * sizeof(D);
#pragma unroll
  for (int k = 0; k < kSize / kStep; ++k) {
    if (r + k * kStep >= extent.rows) break;
    Pack<D, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.at[i] = square.at[r + k * kStep][c + i];
    store_pack(dst + k * kStep * stride, pack);
  }
}

// A tile's work comes in two halves, with a barrier between them if `needs_barrier`.
PYSHARD_INLINE bool needs_barrier(const Tile& tile) {
  return tile.of.block.layout == Layout::kTransposed;
}

template <class S, class D>
PYSHARD_INLINE void before_barrier(const Tile& tile, int thread, Square<S, D>& square) {
  constexpr int N = kPack<S, D>;
  if (tile.of.block.layout == Layout::kRows) {
    move_rows<S, D>(tile, thread);
  } else if (tile.of.block.layout == Layout::kStrided) {
    move_strided<S, D>(tile, thread);
  } else if (tile.of.src_aligned && Extent<kSide<S, D>>(tile).rows % N == 0) {
    fill_square<S, D, N>(tile, thread, square);
  } else {
    fill_square<S, D, 1>(tile, thread, square);
  }
}

template <class S, class D>
PYSHARD_INLINE void after_barrier(const Tile& tile, int thread, const Square<S, D>& square) {
  constexpr int N = kPack<S, D>;
  if (tile.of.dst_aligned && Extent<kSide<S, D>>(tile).columns % N == 0) {
    drain_square<S, D, N>(tile, thread, square);
  } else {
    drain_square<S, D, 1>(tile, thread, square);
  }
}

}  // namespace pyshard::cuda
