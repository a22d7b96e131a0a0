// The head's ops, as plain loops that the compiler vectorizes for the including file.
#pragma once

#include "core/hard_negatives.h"
#include "core/loss.h"
#include "core/sample_ops.h"
#include "core/update.h"

namespace pyshard::cpu {
namespace {

// The `ThreadGroup` of sample_ops.h: one thread, and the lanes of its vector unit.
struct Lanes {
  template <class F>
  PYSHARD_INLINE void for_each(int64_t count, F f) const {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) f(i);
  }

  // Keeps its own partial sums. Those of a `reduction` exist only where the compiler vectorizes,
  // and one accumulator for 512 terms has several times the rounding error.
  template <class F>
  PYSHARD_INLINE auto sum(int64_t count, F f) const {
    constexpr int kParts = 32;
    decltype(f(0)) parts[kParts] = {};
    int64_t first = 0;
    for (; first + kParts <= count; first += kParts) {
      for_each(kParts, [&](int64_t i) { parts[i] += f(first + i); });
    }
    for_each(count - first, [&](int64_t i) { parts[i] += f(first + i); });
#pragma GCC unroll 5
    for (int half = kParts / 2; half > 0; half /= 2) {
      for_each(half, [&](int64_t i) { parts[i] += parts[half + i]; });
    }
    return parts[0];
  }

  template <class F>
  PYSHARD_INLINE auto max(int64_t count, F f) const {
    decltype(f(0)) maximum = -INFINITY;
#pragma omp simd reduction(max : maximum)
    for (int64_t i = 0; i < count; ++i) maximum = max_of(f(i), maximum);
    return maximum;
  }

  template <class F>
  PYSHARD_INLINE int64_t find(int64_t start, int64_t count, F f) const {
    while (start < count && !f(start)) ++start;
    return start;
  }

  bool is_leader() const { return true; }
};

// Not inlined: among all the ops in one function, GCC leaves some loops scalar.
template <class Stored, class Compute, class P>
__attribute__((noinline)) void run_samples(const P op, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) run_sample<Stored, Compute>(op, i, Lanes{});
}

template <class P, class = std::enable_if_t<std::is_base_of_v<SampleOp, P>>>
void run_range(const P& op, int64_t begin, int64_t end) {
  visit_precision(op.precision, [&](auto stored, auto compute) {
    run_samples<decltype(stored), decltype(compute)>(op, begin, end);
  });
}

// Runs an op whose whole batch goes to one thread group.
template <class P>
auto run_range(const P& op, int64_t, int64_t) -> decltype(void(op.accumulate_dtype)) {
  if (op.accumulate_dtype == Scalar::kFloat64) return run_single_group<double>(op, Lanes{});
  run_single_group<float>(op, Lanes{});
}

// Fetches the start of a row ahead of its use: the hardware cannot foresee a jump to it.
PYSHARD_INLINE void prefetch_row(const void* row, int64_t bytes) {
  for (int64_t line = 0; line < min_of<int64_t>(bytes, 2048); line += 64) {
    __builtin_prefetch(static_cast<const char*>(row) + line, 0, 2);
  }
}
constexpr int64_t kRowsAhead = 2;

template <class Stored, class Compute>
__attribute__((noinline)) void gather_centres(const GatherCentres op, int64_t begin, int64_t end) {
  using Acc = AccType<Stored>;
  const int64_t width = op.centres.width;
  const auto centre_at = [&](int64_t i) { return op.centres.row<Stored>(op.first_slot + i); };
  for (int64_t i = begin; i < end; ++i) {
    if (op.has_centre(i + kRowsAhead))
      prefetch_row(centre_at(i + kRowsAhead), width * sizeof(Stored));
    Compute* out = row_of<Compute>(op.out, i, width);
    Acc inverse = 0;
    uint64_t checksum = 0;
    if (op.has_centre(i)) {
      const Stored* centre = centre_at(i);
      inverse = inverse_of_norm(norm_of(Lanes{}, centre, width));
      Lanes{}.for_each(width,
                       [&](int64_t k) { out[k] = convert<Compute>(widened(centre[k]) * inverse); });
      if (op.checksums) {
        checksum = Lanes{}.sum(width, [&](int64_t k) { return checksum_term(centre[k], k); });
      }
    } else {
      memset(out, 0, width * sizeof(Compute));
    }
    if (i >= op.count) continue;
    if (op.inverse_norms) row_of<Acc>(op.inverse_norms)[op.first_slot + i] = inverse;
    if (op.checksums) op.checksums[op.first_slot + i] = checksum;
  }
}

void run_range(const GatherCentres& op, int64_t begin, int64_t end) {
  visit_precision(op.precision, [&](auto stored, auto compute) {
    gather_centres<decltype(stored), decltype(compute)>(op, begin, end);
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
template <class Compute>
PYSHARD_INLINE void find_nearest(const Exponentiate& op, int64_t sample, const Compute* row,
                                 int64_t count) {
  const auto best = Lanes{}.max(count, [&](int64_t k) { return widened(row[k]); });
  if (!op.is_nearer(sample, best)) return;
  const int64_t column =
      Lanes{}.find(0, count - 1, [&](int64_t k) { return widened(row[k]) == best; });
  op.record_nearest(sample, best, column);
}

// Turns all but the highest of each class's cosines to -infinity. The lanes go over a stretch of
// classes: one class at a time, the compiler would branch on each comparison.
template <class Compute>
__attribute__((noinline)) void keep_nearest_sub_centres(Compute* row, int64_t count,
                                                        int64_t sub_centres) {
  using Acc = AccType<Compute>;
  constexpr int64_t kStretch = 256;
  Acc best[kStretch], nearest[kStretch];
  for (int64_t first = 0; first < count; first += kStretch * sub_centres) {
    Compute* cosines = row + first;
    const int64_t classes = min_of(kStretch, (count - first) / sub_centres);
    Lanes{}.for_each(classes, [&](int64_t i) {
      best[i] = widened(cosines[i * sub_centres]);
      nearest[i] = 0;
    });
    for (int k = 1; k < sub_centres; ++k) {
      Lanes{}.for_each(classes, [&](int64_t i) {
        const Acc cosine = widened(cosines[i * sub_centres + k]), earlier = best[i];
        const bool is_nearer = is_nearer_sub_centre(cosine, earlier);
        nearest[i] = is_nearer ? Acc(k) : nearest[i];
        best[i] = is_nearer ? cosine : earlier;
      });
    }
    for (int k = 0; k < sub_centres; ++k) {
      Lanes{}.for_each(classes, [&](int64_t i) {
        const Acc cosine = best[i];
        cosines[i * sub_centres + k] =
            convert<Compute>(nearest[i] == Acc(k) ? cosine : -Acc(INFINITY));
      });
    }
  }
}

template <class Compute, bool kReweights>
void exponentiate(const Exponentiate op, int64_t begin, int64_t end) {
  using Acc = AccType<Compute>;
  const Acc scale = op.scale;
  const int64_t count = op.columns();
  for (int64_t sample = begin; sample < end; ++sample) {
    Compute* row = row_of<Compute>(op.logits, sample, op.padded);
    if (op.sub_centres > 1) keep_nearest_sub_centres(row, count, op.sub_centres);
    if (op.statistics.has_nearest()) find_nearest(op, sample, row, count);
    const int64_t own = op.positive_column(sample);
    for (int64_t k = own; k < min_of(own + op.sub_centres, count); ++k) {
      row[k] = convert<Compute>(-Acc(INFINITY));
    }

    const auto negatives = op.reweighting_of<Acc, kReweights>(sample);
    const Acc maximum =
        Lanes{}.max(count, [&](int64_t k) { return negatives.value(widened(row[k])); });
    const Acc row_max = scale * max_of(maximum, Acc(-1)) + negatives.headroom;
    const Acc sum = Lanes{}.sum(count, [&](int64_t k) {
      const Acc cosine = widened(row[k]);
      const Acc value = exp_of_negative(scale * negatives.value(cosine) - row_max);
      row[k] = convert<Compute>(value * negatives.derivative(cosine));
      return value;
    });
    memset(row + count, 0, (op.padded - count) * sizeof(Compute));
    op.record(sample, row_max, sum);
  }
}

void run_range(const Exponentiate& op, int64_t begin, int64_t end) {
  visit_float(op.precision.compute, [&](auto compute) {
    if (op.reweights()) return exponentiate<decltype(compute), true>(op, begin, end);
    exponentiate<decltype(compute), false>(op, begin, end);
  });
}

template <class Compute, bool kSmooths>
__attribute__((noinline)) void centres_backward(const CentresBackward op, int64_t begin,
                                                int64_t end) {
  using Acc = AccType<Compute>;
  const int64_t width = op.width;
  const Acc of_product = *row_of<Acc>(op.d_loss) * *row_of<Acc>(op.max_factor);
  const Acc* smoothing_grad = row_of<Acc>(op.smoothing_grad);
  for (int64_t i = begin; i < end; ++i) {
    Compute* centre = row_of<Compute>(op.centres, i, width);
    const Compute* product = row_of<Compute>(op.product, i, width);
    const auto d_normalized = [&](int64_t k) {
      return of_product * widened(product[k]) + (kSmooths ? smoothing_grad[k] : -Acc(0));
    };
    const Acc inverse = row_of<Acc>(op.inverse_norms)[op.first_slot + i];
    const Acc radial =
        Lanes{}.sum(width, [&](int64_t k) { return d_normalized(k) * widened(centre[k]); });
    const Acc squares = Lanes{}.sum(width, [&](int64_t k) {
      const Acc tangent = d_normalized(k) - radial * widened(centre[k]);
      if constexpr (sizeof(Compute) > 2) centre[k] = tangent * inverse;
      return tangent * tangent;
    });
    op.record(i, inverse, of_product, radial, squares);
  }
}

void run_range(const CentresBackward& op, int64_t begin, int64_t end) {
  visit_float(op.precision.compute, [&](auto compute) {
    if (op.smoothing_grad) return centres_backward<decltype(compute), true>(op, begin, end);
    centres_backward<decltype(compute), false>(op, begin, end);
  });
}

// After the first tiles, few stretches of a row have a cosine to keep.
template <class Compute>
__attribute__((noinline)) void update_topk(const UpdateTopK op, int64_t begin, int64_t end) {
  using Acc = AccType<Compute>;
  constexpr int64_t kStretch = 256;
  for (int64_t sample = begin; sample < end; ++sample) {
    Compute* logits = row_of<Compute>(op.logits, sample, op.padded);
    if (op.sub_centres > 1) keep_nearest_sub_centres(logits, op.count, op.sub_centres);
    for (int64_t first = 0; first < op.count; first += kStretch) {
      const Compute* row = logits + first;
      const int64_t count = min_of(kStretch, op.count - first);
      const Acc maximum = Lanes{}.max(count, [&](int64_t k) { return widened(row[k]); });
      for (int64_t k = 0; k < count && maximum > op.threshold<Acc>(sample); ++k) {
        const Acc cosine = widened(row[k]);
        if (cosine > op.threshold<Acc>(sample)) op.keep(sample, cosine, first + k);
      }
    }
  }
}

void run_range(const UpdateTopK& op, int64_t begin, int64_t end) {
  visit_float(op.precision.compute,
              [&](auto compute) { update_topk<decltype(compute)>(op, begin, end); });
}

}  // namespace
}  // namespace pyshard::cpu
