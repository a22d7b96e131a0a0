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

// A transposed tile in shared memory, after the sector's worth of columns that precede it. The
// padding spreads a column over the banks.
template <class S, class D>
struct Square {
  D at[kSide<S, D>][kSector<D> + kSide<S, D> + (sizeof(D) < 4 ? 4 / sizeof(D) : 1)];
};

// The part of a Square that is needed and lies inside its block: `rows` rows of the columns
// [begin, end), which count from the tile's own first one.
template <class S, class D>
struct Extent {
  static constexpr int kSize = kSide<S, D>;
  int rows, begin, end;

  PYSHARD_INLINE explicit Extent(const Tile& tile)
      : rows(min_of<int64_t>(kSize, tile.of.block.rows.size - tile.down * kSize)),
        begin(tile.of.dst_aligned || tile.across == 0 ? 0 : -kSector<D>),
        end(min_of<int64_t>(kSize, tile.of.block.columns.size - tile.across * kSize)) {}
};

template <class S, class D, int N>
PYSHARD_INLINE void fill_square(const Tile& tile, int thread, Square<S, D>& square) {
  constexpr int kSize = kSide<S, D>, kAlong = kSize / N, kStep = kThreads / kAlong;
  constexpr int kSteps = (kSector<D> + kSize + kStep - 1) / kStep;
  const Extent<S, D> extent(tile);
  const int r = thread % kAlong * N, c = extent.begin + thread / kAlong;
  if (r >= extent.rows) return;
  const int64_t stride = tile.of.block.columns.src_stride;
  const char* src =
      tile.src + (tile.down * kSize + r) * sizeof(S) + (tile.across * kSize + c) * stride;
  Pack<S, N> packs[kSteps] = {};
#pragma unroll
  for (int k = 0; k < kSteps; ++k, src += kStep * stride) {
    if (c + k * kStep < extent.end) packs[k] = load_pack<S, N>(src);
  }
#pragma unroll
  for (int k = 0; k < kSteps; ++k) {
    if (c + k * kStep >= kSize) break;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      square.at[r + i][kSector<D> + c + k * kStep] = convert<D>(packs[k].at[i]);
    }
  }
}

// Each row's share of the tile is moved back to where a sector of the target begins. So all but a
// row's ends are whole stores, as in `move_rows`, and no two tiles write to one sector of a row.
template <class S, class D>
PYSHARD_INLINE void drain_square(const Tile& tile, int thread, const Square<S, D>& square) {
  constexpr int N = kPack<S, D>, kSize = kSide<S, D>, kAlong = kSize / N, kStep = kThreads / kAlong;
  const Extent<S, D> extent(tile);
  const int64_t stride = tile.of.block.rows.dst_stride;
#pragma unroll
  for (int k = 0; k < kSize / kStep; ++k) {
    const int r = thread / kAlong + k * kStep;
    if (r >= extent.rows) break;
    char* row = tile.dst + (tile.down * kSize + r) * stride + tile.across * kSize * sizeof(D);
    const int shift = reinterpret_cast<uintptr_t>(row) / sizeof(D) % kSector<D>;
    const int c = thread % kAlong * N - shift;
    D* to = reinterpret_cast<D*>(row) + c;
    const D* from = &square.at[r][kSector<D> + c];
    if (c >= extent.begin && c + N <= extent.end) {
      Pack<D, N> pack;
#pragma unroll
      for (int i = 0; i < N; ++i) pack.at[i] = from[i];
      store_pack(to, pack);
    } else {
#pragma unroll 1
      for (int i = 0; i < N; ++i) {
        if (c + i >= extent.begin && c + i < extent.end) to[i] = from[i];
      }
    }
  }
}

// A transposed tile is drained after a barrier. Any other is done once `before_barrier` returns.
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
  } else if (tile.of.src_aligned && Extent<S, D>(tile).rows % N == 0) {
    fill_square<S, D, N>(tile, thread, square);
  } else {
    fill_square<S, D, 1>(tile, thread, square);
  }
}

}  // namespace pyshard::cuda
