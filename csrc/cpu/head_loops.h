// The head's passes, as plain loops that the compiler vectorizes for the including file.
#pragma once

#include "core/loss.h"
#include "core/sample_passes.h"
#include "core/update.h"

namespace pyshard::cpu {
namespace {

// The `Team` of sample_passes.h: one thread, and the lanes of its vector unit.
struct Lanes {
  template <class F>
  PYSHARD_INLINE void each(int64_t count, F f) const {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) f(i);
  }

  // With partial sums of its own. Those of a `reduction` exist only where the compiler vectorizes,
  // and one accumulator for 512 terms has several times the rounding error.
  template <class F>
  PYSHARD_INLINE auto sum(int64_t count, F f) const {
    constexpr int kParts = 32;
    decltype(f(0)) parts[kParts] = {};
    int64_t first = 0;
    for (; first + kParts <= count; first += kParts) {
      each(kParts, [&](int64_t i) { parts[i] += f(first + i); });
    }
    each(count - first, [&](int64_t i) { parts[i] += f(first + i); });
#pragma GCC unroll 5
    for (int half = kParts / 2; half > 0; half /= 2) {
      each(half, [&](int64_t i) { parts[i] += parts[half + i]; });
    }
    return parts[0];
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

// Not inlined: among all the passes in one function, GCC leaves some loops scalar.
template <class Stored, class Narrow, class P>
__attribute__((noinline)) void run_samples(const P pass, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) run_sample<Stored, Narrow>(pass, i, Lanes{});
}

template <class P, class = std::enable_if_t<std::is_base_of_v<SamplePass, P>>>
void run_range(const P& pass, int64_t begin, int64_t end) {
  visit_precision(pass.precision, [&](auto stored, auto narrow) {
    run_samples<decltype(stored), decltype(narrow)>(pass, begin, end);
  });
}

// For a pass that one team takes whole.
template <class P>
auto run_range(const P& pass, int64_t, int64_t) -> decltype(void(pass.real)) {
  if (pass.real == Scalar::kFloat64) return run_whole<double>(pass, Lanes{});
  run_whole<float>(pass, Lanes{});
}

// Fetches the start of a row ahead of its use: the hardware cannot foresee a jump to it.
PYSHARD_INLINE void prefetch_row(const void* row, int64_t bytes) {
  for (int64_t line = 0; line < min_of<int64_t>(bytes, 2048); line += 64) {
    __builtin_prefetch(static_cast<const char*>(row) + line, 0, 2);
  }
}
constexpr int64_t kRowsAhead = 2;

template <class Stored, class Narrow>
__attribute__((noinline)) void gather_centres(const GatherCentres pass, int64_t begin,
                                              int64_t end) {
  using Real = RealFor<Stored>;
  const int64_t width = pass.centres.width;
  const auto centre_at = [&](int64_t i) { return pass.centres.row<Stored>(pass.first_slot + i); };
  for (int64_t i = begin; i < end; ++i) {
    if (pass.has_centre(i + kRowsAhead))
      prefetch_row(centre_at(i + kRowsAhead), width * sizeof(Stored));
    Narrow* out = row_of<Narrow>(pass.out, i, width);
    Real inverse = 0;
    uint64_t checksum = 0;
    if (pass.has_centre(i)) {
      const Stored* centre = centre_at(i);
      inverse = inverse_of_norm(norm_of(Lanes{}, centre, width));
      Lanes{}.each(width,
                   [&](int64_t k) { out[k] = convert<Narrow>(widened(centre[k]) * inverse); });
      if (pass.checksums) {
        checksum = Lanes{}.sum(width, [&](int64_t k) { return checksum_term(centre[k], k); });
      }
    } else {
      memset(out, 0, width * sizeof(Narrow));
    }
    if (i >= pass.count) continue;
    if (pass.inverse_norms) row_of<Real>(pass.inverse_norms)[pass.first_slot + i] = inverse;
    if (pass.checksums) pass.checksums[pass.first_slot + i] = checksum;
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
PYSHARD_INLINE void find_nearest(const Exponentiate& pass, int64_t sample, const Narrow* row,
                                 int64_t count) {
  const auto best = Lanes{}.max(count, [&](int64_t k) { return widened(row[k]); });
  if (!pass.is_nearer(sample, best)) return;
  const int64_t column =
      Lanes{}.find(0, count - 1, [&](int64_t k) { return widened(row[k]) == best; });
  pass.record_nearest(sample, best, column);
}

template <class Narrow, bool kFilters>
void exponentiate(const Exponentiate pass, int64_t begin, int64_t end) {
  using Real = RealFor<Narrow>;
  const Real scale = pass.scale, threshold = pass.filter_threshold;
  const auto is_filtered = [=](Real cosine) { return kFilters && cosine > threshold; };
  const int64_t count = pass.columns();
  for (int64_t sample = begin; sample < end; ++sample) {
    Narrow* row = row_of<Narrow>(pass.logits, sample, pass.padded);
    if (pass.statistics.has_nearest()) find_nearest(pass, sample, row, count);
    const int64_t own = pass.own_column(sample);
    if (own >= 0 && own < count) row[own] = convert<Narrow>(-Real(INFINITY));

    const Real highest = Lanes{}.max(count, [&](int64_t k) {
      const Real cosine = widened(row[k]);
      return is_filtered(cosine) ? 0 : cosine;
    });
    const Real peak = scale * max_of(highest, Real(-1));
    const Real sum = Lanes{}.sum(count, [&](int64_t k) {
      const Real cosine = widened(row[k]);
      const Real value = exp_of_negative(scale * (is_filtered(cosine) ? 0 : cosine) - peak);
      row[k] = convert<Narrow>(is_filtered(cosine) ? 0 : value);
      return value;
    });
    memset(row + count, 0, (pass.padded - count) * sizeof(Narrow));
    pass.record(sample, peak, sum);
  }
}

void run_range(const Exponentiate& pass, int64_t begin, int64_t end) {
  visit_float(pass.precision.narrow, [&](auto narrow) {
    if (pass.filter_threshold != 0) return exponentiate<decltype(narrow), true>(pass, begin, end);
    exponentiate<decltype(narrow), false>(pass, begin, end);
  });
}

template <class Narrow, bool kHasCommon>
__attribute__((noinline)) void project_centres(const ProjectCentres pass, int64_t begin,
                                               int64_t end) {
  using Real = RealFor<Narrow>;
  const int64_t width = pass.width;
  const Real of_product = *row_of<Real>(pass.d_loss) * *row_of<Real>(pass.largest);
  const Real* common = row_of<Real>(pass.common);
  for (int64_t i = begin; i < end; ++i) {
    Narrow* centre = row_of<Narrow>(pass.centres, i, width);
    const Narrow* product = row_of<Narrow>(pass.product, i, width);
    const auto d_unit = [&](int64_t k) {
      return of_product * widened(product[k]) + (kHasCommon ? common[k] : -Real(0));
    };
    const Real inverse = row_of<Real>(pass.inverse_norms)[pass.first_slot + i];
    const Real radial =
        Lanes{}.sum(width, [&](int64_t k) { return d_unit(k) * widened(centre[k]); });
    const Real squares = Lanes{}.sum(width, [&](int64_t k) {
      const Real tangent = d_unit(k) - radial * widened(centre[k]);
      if constexpr (sizeof(Narrow) > 2) centre[k] = tangent * inverse;
      return tangent * tangent;
    });
    pass.record(i, inverse, of_product, radial, squares);
  }
}

void run_range(const ProjectCentres& pass, int64_t begin, int64_t end) {
  visit_float(pass.precision.narrow, [&](auto narrow) {
    if (pass.common) return project_centres<decltype(narrow), true>(pass, begin, end);
    project_centres<decltype(narrow), false>(pass, begin, end);
  });
}

// After the first tiles, few stretches of a row have a cosine to keep.
template <class Narrow>
__attribute__((noinline)) void keep_nearest(const KeepNearest pass, int64_t begin, int64_t end) {
  using Real = RealFor<Narrow>;
  constexpr int64_t kStretch = 256;
  for (int64_t sample = begin; sample < end; ++sample) {
    for (int64_t first = 0; first < pass.count; first += kStretch) {
      const Narrow* row = row_of<Narrow>(pass.logits, sample, pass.padded) + first;
      const int64_t count = min_of(kStretch, pass.count - first);
      const Real highest = Lanes{}.max(count, [&](int64_t k) { return widened(row[k]); });
      for (int64_t k = 0; k < count && highest > pass.threshold<Real>(sample); ++k) {
        const Real cosine = widened(row[k]);
        if (cosine > pass.threshold<Real>(sample)) pass.keep(sample, cosine, first + k);
      }
    }
  }
}

void run_range(const KeepNearest& pass, int64_t begin, int64_t end) {
  visit_float(pass.precision.narrow,
              [&](auto narrow) { keep_nearest<decltype(narrow)>(pass, begin, end); });
}

}  // namespace
}  // namespace pyshard::cpu
