// Plain loops, which the compiler vectorizes for the instruction set of the including file.
#pragma once

#include "core/update.h"
#include "cpu/head_loops.h"

namespace pyshard::cpu {
namespace {

// Not inlined, since several precisions share each of these.
template <Rule kRule, bool kHasGradient, class T, class Acc>
__attribute__((noinline)) void update_row(const Coefficients<Acc> c, uint32_t seed, int64_t width,
                                          const Acc* __restrict gradient, T* __restrict weight,
                                          T* __restrict first, T* __restrict second,
                                          T* __restrict max_second) {
  for (int64_t i = 0; i < width; ++i) {
    update_element<kRule>(c, seed + static_cast<uint32_t>(i), kHasGradient ? gradient[i] : Acc{},
                          weight[i], first[i], second[i], max_second[i]);
  }
}

template <Rule kRule, class T, class Compute>
void update_rows(const Update& u, int64_t begin, int64_t end) {
  using Acc = AccType<T>;
  const auto c = *static_cast<const Coefficients<Acc>*>(u.coefficients);
  const bool is_sparse = u.index && u.every_row, skips = u.index && !u.every_row;
  int64_t slot = begin;
  if (is_sparse) {
    const int64_t place = lower_bound(u.index, u.sampled, u.class_of(begin));
    slot = max_of(u.slot_of(begin, place), place * u.sub_centres);
  }
  for (int64_t i = begin; i < end; ++i) {
    const int64_t row = skips ? u.row_in(i) : i;
    if (row >= u.rows) return;  // The rest is padding.
    const auto at = [&](int k) { return row_of<T>(u.arrays[k], row, u.width); };
    const auto update = [&](const Acc* gradient, int64_t first, int64_t count) {
      update_row<kRule, true>(c, u.seed(row) + static_cast<uint32_t>(first), count, gradient,
                              at(0) + first, at(1) + first, at(2) + first, at(3) + first);
    };
    if (skips && i + kRowsAhead < end) {
      for (int k = 0; k < array_count(kRule); ++k) {
        prefetch_row(row_of<T>(u.arrays[k], u.row_in(i + kRowsAhead), u.width),
                     u.width * sizeof(T));
      }
    }

    if (is_sparse && (slot == u.slots() || u.row_in(slot) != row)) {
      update_row<kRule, false, T, Acc>(c, u.seed(row), u.width, nullptr, at(0), at(1), at(2),
                                       at(3));
      continue;
    }
    if constexpr (sizeof(Compute) > 2) {
      update(row_of<Acc>(u.gradient, slot, u.width), 0, u.width);
    } else if (const int64_t place = u.factored.label_positions[slot]; place >= 0) {
      update(u.factored.label_rows + place * u.width, 0, u.width);
    } else {
      constexpr int64_t kPiece = 512;
      float piece[kPiece];
      for (int64_t first = 0; first < u.width; first += kPiece) {
        const int64_t count = min_of(kPiece, u.width - first);
        expand_row<Compute>(u.factored, slot, u.width, first, count, piece, Lanes{});
        update(piece, first, count);
      }
    }
    ++slot;
  }
}

void run_range(const Update& u, int64_t begin, int64_t end) {
  if (u.is_skipped()) return;
  visit_update(u, [&](auto rule, auto stored, auto compute) {
    update_rows<decltype(rule)::value, decltype(stored), decltype(compute)>(u, begin, end);
  });
}

}  // namespace
}  // namespace pyshard::cpu
