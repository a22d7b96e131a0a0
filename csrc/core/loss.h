// The built-in margins, the cross-entropy, and the slopes of both. One `Team`, as sample_passes.h
// describes it, takes the whole batch. pyshard/head/passes.py says what the fields are.
#pragma once

#include "core/head.h"

namespace pyshard {

struct Margin {
  double m1, m2, m3;
  // For AdaFace, whose margin is `m2`.
  float *batch_mean, *batch_std;
  double h, momentum;
};

// The entries of a fault's cause, and the kinds of fault.
enum Cause { kKind, kLabel, kCauses };
constexpr int64_t kLabelFault = 1, kCapacityFault = 2;

struct CrossEntropy {
  Scalar real;
  int64_t samples, ranks, rank, own_start, own_stop;
  Results results;
  Statistics statistics;
  const int64_t *labels, *slots;
  const void *weights, *targets;
  Margin margin;
  bool straight_through;
  double scale, label_smoothing;
  void *loss, *largest;
  float* fault;
  int64_t *cause, *draws;

  PYSHARD_INLINE Size size() const { return {1, 0}; }

  PYSHARD_INLINE bool is_counted(int64_t sample) const { return slots[sample] != kIgnored; }
};

// NaN stays NaN.
template <class Real>
PYSHARD_INLINE Real clamped(Real x, Real low, Real high) {
  return x < low ? low : x > high ? high : x;
}

// A function of a sample's cosine with its own centre, and its derivative.
template <class Real>
struct Dual {
  Real value, slope;
};

constexpr double kPi = 3.14159265358979323846;

// With no slope at the very ends, where the true one is infinite.
template <class Real>
PYSHARD_INLINE Dual<Real> angle_of(Real own) {
  constexpr Real kLimit = 1 - (sizeof(Real) == 4 ? 0x1p-23 : 0x1p-52);
  const bool is_at_end = own <= -kLimit || own >= kLimit;
  return {arc_cosine(clamped<Real>(own, -1, 1)),
          is_at_end ? 0 : -1 / square_root((1 - own) * (1 + own))};
}

template <class Real>
PYSHARD_INLINE Dual<Real> combined_margin(const Margin& m, Real own, bool keeps_falling) {
  if (m.m1 == 1 && m.m2 == 0) return {own - Real(m.m3), 1};
  const Dual<Real> angle = angle_of(own);
  const Real wider = Real(m.m1) * angle.value + Real(m.m2);
  const Real turns = keeps_falling && wider > 0 ? Real(int64_t(wider / Real(kPi))) : 0;
  const Real rest = wider - turns * Real(kPi);
  return {cosine_of(rest) - 2 * turns - Real(m.m3), -sine_of(rest) * Real(m.m1) * angle.slope};
}

constexpr double kAdaFaceEpsilon = 1e-3;

struct NormStatistics {
  float mean, deviation;
};

template <class Real>
PYSHARD_INLINE Real adaface_norm(const CrossEntropy& p, int64_t sample) {
  return clamped<Real>(p.results.at<Real>(kNorm, sample), 0.001, 100);
}

template <class Real>
PYSHARD_INLINE Dual<Real> adaface_margin(const Margin& m, NormStatistics running, Real own,
                                         Real norm) {
  const Real score = (norm - running.mean) / (running.deviation + float(kAdaFaceEpsilon));
  const Real quality = clamped<Real>(Real(m.h) * score, -1, 1);
  const Dual<Real> angle = angle_of(own);
  const Real moved = angle.value - Real(m.m2) * quality;
  const Real kept = clamped<Real>(moved, kAdaFaceEpsilon, kPi - kAdaFaceEpsilon);
  return {cosine_of(kept) - Real(m.m2) * (1 + quality),
          kept == moved ? -sine_of(kept) * angle.slope : 0};
}

// AdaFace's running statistics, with this batch in them unless a norm is not finite.
template <class Real, class Team>
PYSHARD_INLINE NormStatistics update_norm_statistics(const CrossEntropy& p, bool is_faulty,
                                                     const Team& team) {
  NormStatistics running{*p.margin.batch_mean, *p.margin.batch_std};
  if (p.margin.momentum == 0 || is_faulty) return running;
  const auto sum = [&](auto f) {
    return team.sum(p.samples, [&](int64_t i) { return p.is_counted(i) ? f(i) : Real(0); });
  };
  const Real count = sum([](int64_t) { return Real(1); });
  const Real zero_if_finite = sum([&](int64_t i) { return p.results.at<Real>(kNorm, i) * 0; });
  if (count < 2 || zero_if_finite != 0) return running;

  const Real mean = sum([&](int64_t i) { return adaface_norm<Real>(p, i); }) / count;
  const Real squares = sum([&](int64_t i) {
    const Real difference = adaface_norm<Real>(p, i) - mean;
    return difference * difference;
  });
  const Real momentum = p.margin.momentum;
  running.mean += momentum * (mean - running.mean);
  running.deviation += momentum * (square_root(squares / (count - 1)) - running.deviation);
  if (team.is_leader()) {
    *p.margin.batch_mean = running.mean;
    *p.margin.batch_std = running.deviation;
  }
  return running;
}

// Whether this step, or an earlier one that the host has not heard of, has a fault. Every rank
// comes to the same answer, and the rank that caused a fault records how.
template <class Real, class Team>
PYSHARD_INLINE bool record_fault(const CrossEntropy& p, const Team& team) {
  if (!p.fault) return false;
  if (*p.fault != 0) return true;
  const double from_wrong_to_end = team.max(p.samples, [&](int64_t i) {
    return p.slots[i] == kWrongLabel ? double(p.samples - i) : 0.0;
  });
  const Real shortage =
      team.max(p.ranks, [&](int64_t rank) { return -p.statistics.sampled<Real>(rank); });
  if (from_wrong_to_end <= 0 && shortage <= 0) return false;
  if (!team.is_leader()) return true;

  *p.fault = NAN;
  const int64_t wrong = p.samples - int64_t(from_wrong_to_end);
  if (p.own_start <= wrong && wrong < p.own_stop) {
    p.cause[kKind] = kLabelFault;
    p.cause[kLabel] = p.labels[wrong];
  } else if (p.statistics.sampled<Real>(p.rank) < 0) {
    p.cause[kKind] = kCapacityFault;
  }
  return true;
}

template <class Real>
PYSHARD_INLINE Dual<Real> target_of(const CrossEntropy& p, NormStatistics running, int64_t i) {
  const Real own = p.results.at<Real>(kOwnCosine, i);
  Dual<Real> target;
  if (p.targets) {
    target = {row_of<Real>(p.targets)[i], 0};  // Autograd knows the slope.
  } else if (p.margin.batch_mean) {
    target = adaface_margin(p.margin, running, own, adaface_norm<Real>(p, i));
  } else {
    target = combined_margin(p.margin, own, !p.straight_through);
  }
  if (p.straight_through) target.slope = 1;
  return target;
}

// Writes a sample's loss and its slopes. `share` is its weight in the mean, and `smoothing_share`
// one over the number of classes that all ranks look at.
template <class Real>
PYSHARD_INLINE Real sample_loss(const CrossEntropy& p, int64_t i, Dual<Real> target, Real share,
                                Real smoothing_share) {
  const Real scale = p.scale, smoothing = p.label_smoothing * p.scale;
  // The loss is softplus(excess), and the other classes' probability is its sigmoid.
  const Real excess = p.results.at<Real>(kNegativeLse, i) - scale * target.value;
  const Real small = exponential(excess > 0 ? -excess : excess);
  const Real others = (excess > 0 ? 1 : small) / (1 + small);
  Real loss = (excess > 0 ? excess : 0) + logarithm_of_1_plus(small);
  if (smoothing != 0) {
    // Smoothing moves part of the target from the sample's own logit to the mean of all.
    Real all = target.value - p.results.at<Real>(kOwnCosine, i);
    for (int64_t rank = 0; rank < p.ranks; ++rank)
      all += p.statistics.at<Real>(kCosineSum, i, rank);
    loss += smoothing * (target.value - all * smoothing_share);
  }

  const Real sum_slope = -share * smoothing * smoothing_share;
  const Real target_slope = share * (smoothing - scale * others) + sum_slope;
  p.results.at<Real>(kSampleLoss, i) = loss;
  p.results.at<Real>(kLseSlope, i) = share * scale * others;
  p.results.at<Real>(kCosineSlope, i) = target_slope * target.slope - sum_slope;
  p.results.at<Real>(kTargetSlope, i) = target_slope;
  p.results.at<Real>(kSumSlope, i) = sum_slope;
  return loss;
}

template <class Real, class Team>
PYSHARD_INLINE void run_whole(const CrossEntropy& p, const Team& team) {
  const bool is_faulty = p.samples > 0 && record_fault<Real>(p, team);
  NormStatistics running{};
  if (p.margin.batch_mean) running = update_norm_statistics<Real>(p, is_faulty, team);
  const auto weight_of = [&](int64_t i) {
    return !p.is_counted(i) ? 0 : p.weights ? row_of<Real>(p.weights)[i] : Real(1);
  };
  Real total_weight = team.sum(p.samples, weight_of);
  if (total_weight == 0) total_weight = 1;
  const Real classes =
      team.sum(p.ranks, [&](int64_t rank) { return p.statistics.sampled<Real>(rank); });

  const Real total = team.sum(p.samples, [&](int64_t i) {
    if (is_faulty || !p.is_counted(i)) {
      for (int row = kSampleLoss; row < kResults; ++row) p.results.at<Real>(Result(row), i) = 0;
      if (is_faulty) p.results.at<Real>(kSampleLoss, i) = NAN;
      return Real(0);
    }
    const Real weight = weight_of(i);
    return weight * sample_loss(p, i, target_of<Real>(p, running, i), weight / total_weight,
                                1 / max_of<Real>(classes, 1));
  });
  const Real largest = team.max(p.samples, [&](int64_t i) {
    const Real factor = p.results.factor(i, p.statistics.at<Real>(kPeak, i, p.rank));
    return max_of(factor, -factor);
  });

  if (!team.is_leader()) return;
  *row_of<Real>(p.loss) = is_faulty ? Real(NAN) : total / total_weight;
  *row_of<Real>(p.largest) = max_of(largest, Real(1e-30));
  if (p.draws && !is_faulty) ++*p.draws;
}

}  // namespace pyshard
