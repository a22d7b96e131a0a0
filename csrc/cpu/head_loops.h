// The head's passes, as plain loops that the compiler vectorizes for the including file.
#pragma once

#include "core/sample_passes.h"

namespace pyshard::cpu {
namespace {

// The `Team` of sample_passes.h: one thread, and the lanes of its vector unit.
struct Lanes {
  template <class F>
  PYSHARD_INLINE void each(int64_t count, F f) const {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) f(i);
  }

  template <class F>
  PYSHARD_INLINE auto sum(int64_t count, F f) const {
    decltype(f(0)) total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < count; ++i) total += f(i);
    return total;
  }

  template <class F>
  PYSHARD_INLINE auto max(int64_t count, F f) const {
    decltype(f(0)) highest = -INFINITY;
#pragma omp simd reduction(max : highest)
    for (int64_t i = 0; i < count; ++i) highest = max_of(f(i), highest);
    return highest;
  }

  template <class F>
  PYSHARD_INLINE int64_t find(int64_t start, int64_t count, F f) const {
    while (start < count && !f(start)) ++start;
    return start;
  }

  bool is_leader() const { return true; }
};

template <class P, class = std::enable_if_t<std::is_base_of_v<SamplePass, P>>>
void run_range(const P pass, int64_t begin, int64_t end) {
  visit_precision(pass.precision, [&](auto stored, auto narrow) {
    for (int64_t i = begin; i < end; ++i) {
      run_sample<decltype(stored), decltype(narrow)>(pass, i, Lanes{});
    }
  });
}

// Row `i` of a tile, while a later one is fetched: the hardware cannot foresee a jump to it.
template <class Stored>
PYSHARD_INLINE const Stored* next_centre(const TileCentres& centres, int64_t i) {
  constexpr int64_t kRowsAhead = 2, kMaxBytes = 2048;
  if (i + kRowsAhead < centres.count) {
    const char* later = reinterpret_cast<const char*>(centres.row<Stored>(i + kRowsAhead));
    const int64_t bytes = min_of<int64_t>(centres.width * sizeof(Stored), kMaxBytes);
    for (int64_t line = 0; line < bytes; line += 64) __builtin_prefetch(later + line, 0, 2);
  }
  return centres.row<Stored>(i);
}

template <class Stored, class Narrow>
void gather_centres(const GatherCentres pass, int64_t begin, int64_t end) {
  const int64_t width = pass.centres.width;
  for (int64_t i = begin; i < end; ++i) {
    Narrow* out = row_of<Narrow>(pass.out, i, width);
    if (i >= pass.centres.count) {
      memset(out, 0, width * sizeof(Narrow));
      continue;
    }
    const Stored* centre = next_centre<Stored>(pass.centres, i);
    const auto inverse = inverse_of_norm(norm_of(Lanes{}, centre, width));
    Lanes{}.each(width, [&](int64_t k) { out[k] = convert<Narrow>(widened(centre[k]) * inverse); });
  }
}

void run_range(const GatherCentres& pass, int64_t begin, int64_t end) {
  visit_precision(pass.precision, [&](auto stored, auto narrow) {
    gather_centres<decltype(stored), decltype(narrow)>(pass, begin, end);
  });
}

// exp(x) for x up to about 0, in a form that vectorizes. What would be subnormal is 0, since such
// operands slow a matrix product down many times.
PYSHARD_INLINE float exp_of_negative(float x) {
  // x = n ln 2 + r. Adding this rounds to an integer, which then sits in the lowest bits.
  constexpr float kRounder = 0x1.8p23f;
  const float rounded = x * 1.44269504f + kRounder, n = rounded - kRounder;
  const float r = (x - n * 0.693145751953125f) - n * 1.42860682e-6f;
  float series = 1.f / 5040;
  for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = series * r + term;
  }
  const float power = bit_cast<float>((bit_cast<uint32_t>(rounded) + 127) << 23);
  return x < -87.f ? 0.f : series * power;
}

PYSHARD_INLINE double exp_of_negative(double x) { return exp(x); }

// Few tiles have a nearer class than those before them, so its column is seldom looked for.
template <class Narrow>
PYSHARD_INLINE void find_nearest(const Exponentiate& pass, int64_t sample, const Narrow* row) {
  const auto best = Lanes{}.max(pass.count, [&](int64_t k) { return widened(row[k]); });
  if (!pass.is_nearer(sample, best)) return;
  const int64_t column =
      Lanes{}.find(0, pass.count - 1, [&](int64_t k) { return widened(row[k]) == best; });
  pass.record_nearest(sample, best, column);
}

template <class Narrow, bool kFilters>
void exponentiate(const Exponentiate pass, int64_t begin, int64_t end) {
  using Real = RealFor<Narrow>;
  const Real scale = pass.scale, threshold = pass.filter_threshold;
  const auto is_filtered = [=](Real cosine) { return kFilters && cosine > threshold; };
  for (int64_t sample = begin; sample < end; ++sample) {
    Narrow* row = row_of<Narrow>(pass.logits, sample, pass.padded);
    if (pass.nearest) find_nearest(pass, sample, row);
    const int64_t own = pass.own_column(sample);
    if (own >= 0 && own < pass.count) row[own] = convert<Narrow>(-Real(INFINITY));

    const Real highest = Lanes{}.max(pass.count, [&](int64_t k) {
      const Real cosine = widened(row[k]);
      return is_filtered(cosine) ? 0 : cosine;
    });
    const Real peak = scale * max_of(highest, Real(-1));
    const Real sum = Lanes{}.sum(pass.count, [&](int64_t k) {
      const Real cosine = widened(row[k]);
      const Real value = exp_of_negative(scale * (is_filtered(cosine) ? 0 : cosine) - peak);
      row[k] = convert<Narrow>(is_filtered(cosine) ? 0 : value);
      return value;
    });
    memset(row + pass.count, 0, (pass.padded - pass.count) * sizeof(Narrow));
    pass.record(sample, peak, sum);
  }
}

void run_range(const Exponentiate& pass, int64_t begin, int64_t end) {
  visit_float(pass.precision.narrow, [&](auto narrow) {
    if (pass.filter_threshold != 0) return exponentiate<decltype(narrow), true>(pass, begin, end);
    exponentiate<decltype(narrow), false>(pass, begin, end);
  });
}

template <class Stored, class Narrow>
void project_centres(const ProjectCentres pass, int64_t begin, int64_t end) {
  using Real = RealFor<Stored>;
  const int64_t width = pass.centres.width;
  for (int64_t i = begin; i < end; ++i) {
    const Stored* centre = next_centre<Stored>(pass.centres, i);
    const Narrow* product = row_of<Narrow>(pass.product, i, width);
    Real* row = row_of<Real>(pass.rows, i, width);
    const Real inverse = inverse_of_norm(norm_of(Lanes{}, centre, width));
    const Real radial = dot(Lanes{}, product, centre, width) * inverse * inverse;
    const Real factor = *row_of<Real>(pass.largest) * inverse;
    const Real squares = Lanes{}.sum(width, [&](int64_t k) {
      const Real tangent = widened(product[k]) - radial * widened(centre[k]);
      row[k] = tangent * factor;
      return tangent * tangent;
    });
    row_of<Real>(pass.row_norms)[i] = square_root(squares) * factor;
  }
}

void run_range(const ProjectCentres& pass, int64_t begin, int64_t end) {
  visit_precision(pass.precision, [&](auto stored, auto narrow) {
    project_centres<decltype(stored), decltype(narrow)>(pass, begin, end);
  });
}

}  // namespace
}  // namespace pyshard::cpu
