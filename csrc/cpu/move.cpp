// Cuts blocks into tiles, and shares the tiles among threads.
#include "cpu/move.h"

#include <algorithm>
#include <memory>

#include "cpu/threads.h"

namespace pyshard::cpu {
namespace {

constexpr size_t kBlocksAtOnce = 1 << 14;
// A smaller result is likely to be read again from the cache.
constexpr int64_t kStreamingBytes = 32 << 20;
// A transposed tile, its scratch copy and the next tile fit in a 512 KiB L2 cache together.
constexpr int64_t kTileBytes = 128 << 10;
constexpr int64_t kTransposedColumns = 256;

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
    const int64_t rows = std::min(block.rows.size, budget / columns);
    const int64_t planes = std::min(block.planes.size, budget / (rows * columns));
    tilings_.push_back({tiles_, planes, rows, columns});
    tiles_ += ceil_div(block.planes.size, planes) * ceil_div(block.rows.size, rows) *
              ceil_div(block.columns.size, columns);
    elements_ += block.elements();
    if (transposed) scratch_bytes_ = std::max(scratch_bytes_, rows * scratch_stride(columns));
  }

  // Long rows get an odd number of cache lines, so that a column does not fall in one cache set.
  int64_t scratch_stride(int64_t columns) const {
    const int64_t bytes = columns * src_size_;
    return bytes < 4 * kLine ? bytes : (ceil_div(bytes, kLine) | 1) * kLine;
  }

  void move_tiles(int64_t begin, int64_t end) const {
    const bool stream = elements_ * dst_size_ >= kStreamingBytes;
    const std::unique_ptr<char[]> memory(new char[scratch_bytes_ + kLine]);
    char* scratch = memory.get() + -reinterpret_cast<uintptr_t>(memory.get()) % kLine;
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
                  scratch, stream);
      }
    }
    if (stream) fence_();
  }

  void move_tile(const Block& block, const Tile& tile, char* scratch, bool stream) const {
    if (block.layout == Layout::kStrided) return strided_(block, tile);
    if (block.layout == Layout::kTransposed) return transpose_tile(block, tile, scratch, stream);
    const char* src = tile.src + block.columns.src_offset(tile.column);
    char* dst = tile.dst + block.columns.dst_offset(tile.column);
    for (int64_t r = tile.row; r < tile.row_end; ++r) {
      kernels_.row(dst + block.rows.dst_offset(r), src + block.rows.src_offset(r),
                   tile.column_end - tile.column, stream);
    }
  }

  // Transposing into the cache first lets both reads and writes of memory run in long lines. The
  // next tile is fetched while this one is written, so that they also overlap.
  void transpose_tile(const Block& block, const Tile& tile, char* scratch, bool stream) const {
    const int64_t rows = tile.row_end - tile.row, columns = tile.column_end - tile.column;
    const int64_t src_stride = block.columns.src_stride, dst_stride = block.rows.dst_stride;
    const int64_t stride = scratch_stride(columns);
    const char* src = tile.src + tile.column * src_stride + tile.row * src_size_;
    char* dst = tile.dst + tile.row * dst_stride + tile.column * dst_size_;
    kernels_.transpose(scratch, stride, src, src_stride, rows, columns);
    if (stride == columns * src_size_ && dst_stride == columns * dst_size_) {
      return kernels_.row(dst, scratch, rows * columns, stream);
    }
    const bool ends_band = tile.column_end == block.columns.size;
    const char* next = ends_band ? tile.src + tile.row_end * src_size_ : src + columns * src_stride;
    for (int64_t r = 0, c = 0; r < rows; ++r, dst += dst_stride) {
      for (; c * rows < (r + 1) * columns; ++c) {
        for (int64_t byte = 0; byte < rows * src_size_; byte += kLine) {
          __builtin_prefetch(next + c * src_stride + byte, 0, 2);
        }
      }
      // A row's partial first and last lines are not streamed, so they have to be read.
      const char* ahead = dst + 4 * dst_stride;
      for (const char* edge : {ahead, ahead + columns * dst_size_}) {
        if (reinterpret_cast<uintptr_t>(edge) % kLine) __builtin_prefetch(edge, 1);
      }
      kernels_.row(dst, scratch + r * stride, columns, stream);
    }
  }

  const std::vector<Block>& blocks_;
  const MoveKernels kernels_;
  void (*const fence_)();
  const int64_t src_size_, dst_size_;
  StridedKernel strided_ = nullptr;
  std::vector<Tiling> tilings_;
  int64_t tiles_ = 0, elements_ = 0, scratch_bytes_ = 0;
};

}  // namespace

void move(const Batch& batch, const Kernels& kernels, int thread_limit) {
  simplify(batch, kBlocksAtOnce, [&](DType src, DType dst, const std::vector<Block>& blocks) {
    Mover(src, dst, blocks, kernels).run(thread_limit);
  });
}

}  // namespace pyshard::cpu
