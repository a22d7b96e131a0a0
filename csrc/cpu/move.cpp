// Cuts blocks into tiles, and shares the tiles among threads.
#include "cpu/move.h"

#include <algorithm>

#include "cpu/threads.h"

namespace pyshard::cpu {
namespace {

constexpr size_t kBlocksAtOnce = 1 << 14;
// A smaller result is likely to be read again from the cache.
constexpr int64_t kStreamingBytes = 32 << 20;
constexpr int64_t kTileBytes = 128 << 10;
// A transposed tile reads the source in runs of this many bytes, from this many columns. A band of
// it and the next one only just fit in a 512 KiB L2 cache together, so runs from `[D, n]`, which
// lie far apart and compete for the cache's sets, are half as long.
constexpr int64_t kTransposedRunBytes = 2048;
constexpr int64_t kTransposedColumns = 4 * kBand;

struct Tiling {
  int64_t first;  // The number of tiles in earlier blocks.
  int64_t planes, rows, columns;
};

struct Tile {
  const char* src;
  char* dst;
  int64_t row, row_end, column, column_end;
};

using StridedKernel = void (*)(const Block&, const Tile&);

template <class S, class D>
void move_strided(const Block& block, const Tile& tile) {
  const Axis columns = block.columns;
  for (int64_t r = tile.row; r < tile.row_end; ++r) {
    const char* src = tile.src + block.rows.src_offset(r);
    char* dst = tile.dst + block.rows.dst_offset(r);
    for (int64_t c = tile.column; c < tile.column_end; ++c) {
      store(dst + columns.dst_offset(c), convert<D>(load<S>(src + columns.src_offset(c))));
    }
  }
}

class Mover {
 public:
  Mover(DType src_type, DType dst_type, const std::vector<Block>& blocks, const Kernels& kernels)
      : blocks_(blocks),
        kernels_(kernels.move(src_type, dst_type)),
        fence_(kernels.fence),
        src_size_(src_type.size),
        dst_size_(dst_type.size) {
    visit_pair(src_type, dst_type,
               [&](auto from, auto to) { strided_ = move_strided<decltype(from), decltype(to)>; });
    for (const Block& block : blocks) add_tiling(block);
  }

  void run(int thread_limit) const {
    parallel_for(tiles_, threads_for(elements_ * std::max(src_size_, dst_size_), thread_limit),
                 [this](int64_t begin, int64_t end) { move_tiles(begin, end); });
  }

 private:
  void add_tiling(const Block& block) {
    const bool transposed = block.layout == Layout::kTransposed;
    const int64_t budget = kTileBytes / src_size_;
    const int64_t columns = std::min(block.columns.size, transposed ? kTransposedColumns : budget);
    const int64_t run_bytes = kTransposedRunBytes / (block.rows.size > block.columns.size ? 2 : 1);
    const int64_t rows =
        std::min(block.rows.size, transposed ? run_bytes / src_size_ : budget / columns);
    const int64_t planes = std::clamp<int64_t>(budget / (rows * columns), 1, block.planes.size);
    tilings_.push_back({tiles_, planes, rows, columns});
    tiles_ += ceil_div(block.planes.size, planes) * ceil_div(block.rows.size, rows) *
              ceil_div(block.columns.size, columns);
    elements_ += block.elements();
  }

  void move_tiles(int64_t begin, int64_t end) const {
    const bool stream = elements_ * dst_size_ >= kStreamingBytes;
    size_t b = 0;
    for (int64_t t = begin; t < end; ++t) {
      while (b + 1 < tilings_.size() && tilings_[b + 1].first <= t) ++b;
      const Block& block = blocks_[b];
      const Tiling& tiling = tilings_[b];
      const int64_t across = ceil_div(block.columns.size, tiling.columns);
      const int64_t down = ceil_div(block.rows.size, tiling.rows);
      const int64_t i = t - tiling.first;
      const int64_t column = i % across * tiling.columns, row = i / across % down * tiling.rows;
      const int64_t plane = i / across / down * tiling.planes;
      for (int64_t p = plane; p < std::min(plane + tiling.planes, block.planes.size); ++p) {
        move_tile(block,
                  {block.src + block.planes.src_offset(p), block.dst + block.planes.dst_offset(p),
                   row, std::min(row + tiling.rows, block.rows.size), column,
                   std::min(column + tiling.columns, block.columns.size)},
                  stream);
      }
    }
    if (stream) fence_();
  }

  void move_tile(const Block& block, const Tile& tile, bool stream) const {
    if (block.layout == Layout::kStrided) return strided_(block, tile);
    if (block.layout == Layout::kTransposed) return transpose_tile(block, tile, stream);
    const char* src = tile.src + block.columns.src_offset(tile.column);
    char* dst = tile.dst + block.columns.dst_offset(tile.column);
    for (int64_t r = tile.row; r < tile.row_end; ++r) {
      kernels_.row(dst + block.rows.dst_offset(r), src + block.rows.src_offset(r),
                   tile.column_end - tile.column, stream);
    }
  }

  void transpose_tile(const Block& block, const Tile& tile, bool stream) const {
    Transposition t{};
    t.dst_stride = block.rows.dst_stride;
    t.src_stride = block.columns.src_stride;
    t.dst = tile.dst + tile.row * t.dst_stride;
    t.src = tile.src + tile.row * src_size_;
    t.rows = tile.row_end - tile.row;
    t.columns = block.columns.size;
    t.begin = tile.column;
    t.end = tile.column_end;
    t.stream = stream;
    kernels_.transpose(t);
  }

  const std::vector<Block>& blocks_;
  const MoveKernels kernels_;
  void (*const fence_)();
  const int64_t src_size_, dst_size_;
  StridedKernel strided_ = nullptr;
  std::vector<Tiling> tilings_;
  int64_t tiles_ = 0, elements_ = 0;
};

}  // namespace

void move(const Batch& batch, const Kernels& kernels, int thread_limit) {
  simplify(batch, kBlocksAtOnce, [&](DType src, DType dst, const std::vector<Block>& blocks) {
    Mover(src, dst, blocks, kernels).run(thread_limit);
  });
}

}  // namespace pyshard::cpu
