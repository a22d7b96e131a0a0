// Plain loops, which the compiler vectorizes for the instruction set of the including file.
#pragma once

#include "core/update.h"

namespace pyshard::cpu {
namespace {

constexpr int64_t kRowsAhead = 2;

template <Rule kRule, bool kHasGradient, class T, class Real>
void update_row(const Coefficients<Real> c, uint32_t seed, int64_t width,
                const Real* __restrict gradient, T* __restrict weight, T* __restrict first,
                T* __restrict second, T* __restrict peak) {
  for (int64_t i = 0; i < width; ++i) {
    update_element<kRule>(c, seed + static_cast<uint32_t>(i), kHasGradient ? gradient[i] : Real{},
                          weight[i], first[i], second[i], peak[i]);
  }
}

template <Rule kRule, class T>
void update_rows(const Update& u, int64_t begin, int64_t end) {
  using Real = RealFor<T>;
  const auto c = narrowed<Real>(u);
  const bool is_sparse = u.index && u.every_row, skips = u.index && !u.every_row;
  int64_t slot = is_sparse ? first_not_below(u.index, u.sampled, begin) : begin;
  for (int64_t i = begin; i < end; ++i) {
    const int64_t row = skips ? u.index[i] : i, bytes = u.width * sizeof(T);
    const auto at = [&](int k) { return reinterpret_cast<T*>(u.arrays[k] + row * bytes); };
    const auto seed = static_cast<uint32_t>(hash64(u.key, u.first_class + row));
    if (skips && i + kRowsAhead < end) {  // The hardware cannot foresee a jump to another row.
      for (int k = 0; k < array_count(kRule); ++k) {
        const char* next = u.arrays[k] + u.index[i + kRowsAhead] * bytes;
        for (int64_t line = 0; line < min_of<int64_t>(bytes, 2048); line += 64) {
          __builtin_prefetch(next + line, 1, 2);
        }
      }
    }
    if (!is_sparse || (slot < u.sampled && u.index[slot] == row)) {
      const Real* gradient = reinterpret_cast<const Real*>(u.gradient) + slot++ * u.width;
      update_row<kRule, true>(c, seed, u.width, gradient, at(0), at(1), at(2), at(3));
    } else {
      update_row<kRule, false, T, Real>(c, seed, u.width, nullptr, at(0), at(1), at(2), at(3));
    }
  }
}

void run_range(const Update& u, int64_t begin, int64_t end) {
  visit_update(u, [&](auto rule, auto element) {
    update_rows<decltype(rule)::value, decltype(element)>(u, begin, end);
  });
}

}  // namespace
}  // namespace pyshard::cpu
