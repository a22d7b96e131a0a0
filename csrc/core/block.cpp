#include "core/block.h"

#include <algorithm>

namespace pyshard {
namespace {

// Puts the axes in the target's memory order, and joins those that are contiguous on both sides.
void canonicalize(Region& region) {
  auto& axes = region.axes;
  const auto is_single = [](const Axis& a) { return a.size == 1 && !a.index; };
  axes.erase(std::remove_if(axes.begin(), axes.end(), is_single), axes.end());
  for (Axis& axis : axes) {
    if (axis.dst_stride < 0 && !axis.index) {
      region.src += axis.src_offset(axis.size - 1);
      region.dst += axis.dst_offset(axis.size - 1);
      axis = {axis.size, -axis.src_stride, -axis.dst_stride};
    }
  }
  std::sort(axes.begin(), axes.end(),
            [](const Axis& a, const Axis& b) { return a.dst_stride > b.dst_stride; });

  size_t count = 0;
  for (const Axis& inner : axes) {
    Axis* outer = count ? &axes[count - 1] : nullptr;
    if (outer && !outer->index && !inner.index &&
        outer->src_stride == inner.size * inner.src_stride &&
        outer->dst_stride == inner.size * inner.dst_stride) {
      *outer = {outer->size * inner.size, inner.src_stride, inner.dst_stride};
    } else {
      axes[count++] = inner;
    }
  }
  axes.resize(count);
}

Axis take(std::vector<Axis>& axes, std::vector<Axis>::iterator which) {
  if (which == axes.end()) return {};
  const Axis axis = *which;
  axes.erase(which);
  return axis;
}

Axis take_last(std::vector<Axis>& axes) {
  return take(axes, axes.empty() ? axes.end() : axes.end() - 1);
}

// Chooses a block's three axes, and leaves the others in `region`.
Block take_block(Region& region, int src_size, int dst_size) {
  auto& axes = region.axes;
  const auto adjacent_in_source = [&](const Axis& a) {
    return !a.index && a.src_stride == src_size;
  };
  Block block{region.src, region.dst, {}, {}, take_last(axes), Layout::kStrided};
  if (!block.columns.index && block.columns.dst_stride == dst_size) {
    const auto rows = std::find_if(axes.begin(), axes.end(), adjacent_in_source);
    if (adjacent_in_source(block.columns)) {
      block.layout = Layout::kRows;
    } else if (rows != axes.end()) {
      block.layout = Layout::kTransposed;
      block.rows = take(axes, rows);
    }
  }
  if (block.layout != Layout::kTransposed) block.rows = take_last(axes);
  // An indexed axis must end up inside the block: its index may be in device memory.
  const auto by_priority = [](const Axis& a, const Axis& b) {
    return std::pair(a.index != nullptr, a.size) < std::pair(b.index != nullptr, b.size);
  };
  block.planes = take(axes, std::max_element(axes.begin(), axes.end(), by_priority));
  return block;
}

template <class Emit>
void repeat(const Block& block, const Axis* axis, const Axis* end, Emit& emit) {
  if (axis == end) return emit(block);
  for (int64_t i = 0; i < axis->size; ++i) {
    Block shifted = block;
    shifted.src += axis->src_offset(i);
    shifted.dst += axis->dst_offset(i);
    repeat(shifted, axis + 1, end, emit);
  }
}

}  // namespace

void simplify(const Batch& batch, size_t limit, const BlockSink& sink) {
  DType src_type = batch.src_type, dst_type = batch.dst_type;
  Axis words;  // An element of unusual width (complex256, say) is copied as several words.
  if (src_type == dst_type) {
    const int word = std::min(src_type.size & -src_type.size, 16);
    words = {src_type.size / word, word, word};
    src_type = dst_type = {Scalar::kOpaque, word};
  }

  std::vector<Block> blocks;
  blocks.reserve(std::min(batch.regions.size(), limit));
  auto emit = [&](const Block& block) {
    blocks.push_back(block);
    if (blocks.size() < limit) return;
    sink(src_type, dst_type, blocks);
    blocks.clear();
  };
  Region region;  // Outside the loop, so that its axes are allocated once.
  for (const Region& given : batch.regions) {
    region = given;
    auto& axes = region.axes;
    if (std::any_of(axes.begin(), axes.end(), [](const Axis& a) { return a.size == 0; })) continue;
    axes.push_back(words);
    canonicalize(region);
    const Block block = take_block(region, src_type.size, dst_type.size);
    repeat(block, axes.data(), axes.data() + axes.size(), emit);
  }
  if (!blocks.empty()) sink(src_type, dst_type, blocks);
}

}  // namespace pyshard
