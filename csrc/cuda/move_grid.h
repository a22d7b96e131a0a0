// How a batch of blocks is laid over one grid: each thread block takes one tile.
#pragma once

#include "core/block.h"

namespace pyshard::cuda {

constexpr int kThreads = 256;
constexpr int kPacksPerThread = 4;
// What fits in a kernel's arguments (4 KiB), so that a launch needs no upload.
constexpr int kBlocksPerLaunch = 26;

// Elements in a pack: 16 bytes of the wider type.
template <class S, class D>
constexpr int kPack = 16 / (sizeof(S) > sizeof(D) ? sizeof(S) : sizeof(D));

// The side of a transposed tile.
template <class S, class D>
constexpr int kSide = kPack<S, D> >= 4 ? 64 : 32;

// Elements in a sector: the 32 bytes that device memory moves at once.
template <class D>
constexpr int kSector = 32 / sizeof(D);

struct TiledBlock {
  Block block;
  int64_t across, down;  // Tiles in one plane.
  int width_log2;        // Packs (kRows) or elements (kStrided) across a tile.
  // Whether every row begins on a pack's boundary, or, in a transposed target, on a sector's.
  bool src_aligned, dst_aligned;
};

struct MoveGrid {
  int count;
  int64_t tiles;
  int64_t first_tile[kBlocksPerLaunch];
  TiledBlock blocks[kBlocksPerLaunch];
};

struct Tile {
  const TiledBlock& of;
  const char* src;
  char* dst;
  int64_t across, down;
};

PYSHARD_INLINE Tile locate(const MoveGrid& grid, int64_t tile) {
  int low = 0;
  for (int high = grid.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (grid.first_tile[middle] <= tile ? low : high) = middle;
  }
  const TiledBlock& tiled = grid.blocks[low];
  const Block& block = tiled.block;
  const uint64_t i = tile - grid.first_tile[low];
  const uint64_t band = i / tiled.across, plane = band / tiled.down;
  return {tiled, block.src + block.planes.src_offset(plane),
          block.dst + block.planes.dst_offset(plane), static_cast<int64_t>(i - band * tiled.across),
          static_cast<int64_t>(band - plane * tiled.down)};
}

#ifndef __CUDACC_RTC__
template <class S, class D>
TiledBlock tile_block(const Block& block) {
  constexpr int kSlots = kThreads * kPacksPerThread;
  const bool transposed = block.layout == Layout::kTransposed;
  const auto aligned = [](const char* base, int64_t planes, int64_t rows, size_t bytes) {
    return (reinterpret_cast<uintptr_t>(base) | planes | rows) % bytes == 0;
  };
  TiledBlock tiled{block, 0, 0, 0, false, false};
  tiled.src_aligned =
      aligned(block.src, block.planes.src_stride,
              (transposed ? block.columns : block.rows).src_stride, sizeof(S) * kPack<S, D>);
  tiled.dst_aligned = aligned(block.dst, block.planes.dst_stride, block.rows.dst_stride,
                              sizeof(D) * (transposed ? kSector<D> : kPack<S, D>));
  if (transposed) {
    // Tiles count from the start of the sector in which a row begins.
    const int64_t lead = tiled.dst_aligned ? 0 : kSector<D> - 1;
    tiled.across = ceil_div(lead + block.columns.size, kSide<S, D>);
    tiled.down = ceil_div(block.rows.size, kSide<S, D>);
    return tiled;
  }
  int64_t width = block.columns.size;
  // A row that begins inside a pack spills into one more.
  if (block.layout == Layout::kRows) width = ceil_div(width, kPack<S, D>) + !tiled.dst_aligned;
  while (1 << tiled.width_log2 < min_of<int64_t>(width, kSlots)) ++tiled.width_log2;
  tiled.across = ceil_div(width, 1 << tiled.width_log2);
  tiled.down = ceil_div(block.rows.size, kSlots >> tiled.width_log2);
  return tiled;
}

// Calls `launch(grid, S{}, D{})` for each launch that the batch needs: one, up to
// kBlocksPerLaunch blocks.
template <class Launch>
void for_each_grid(const Batch& batch, Launch&& launch) {
  simplify(batch, kBlocksPerLaunch, [&](DType src, DType dst, const std::vector<Block>& blocks) {
    visit_pair(src, dst, [&](auto from, auto to) {
      MoveGrid grid{};
      for (const Block& block : blocks) {
        const TiledBlock tiled = tile_block<decltype(from), decltype(to)>(block);
        grid.first_tile[grid.count] = grid.tiles;
        grid.blocks[grid.count++] = tiled;
        grid.tiles += tiled.across * tiled.down * block.planes.size;
      }
      launch(grid, from, to);
    });
  });
}
#endif

}  // namespace pyshard::cuda
