// The built-in margins, the cross-entropy, and their derivatives. One `ThreadGroup` (sample_ops.h)
// takes the whole batch. pyshard/head/ops.py explains the fields.
#pragma once

#include "core/head.h"

namespace pyshard {

struct MarginParameters {
  double m1, m2, m3, min_cosine, fallback_margin;
  bool keeps_falling;
  // For AdaFace, whose margin is `m2`.
  float *batch_mean, *batch_std;
  double h, momentum;
};

// The entries of a fault's cause, and the kinds of fault.
enum Cause { kKind, kLabel, kCauses };
constexpr int64_t kLabelFault = 1, kCapacityFault = 2;

struct CrossEntropy {
  Scalar accumulate_dtype;
  int64_t samples, ranks, rank, own_start, own_stop;
  SampleResults results;
  RankStatistics statistics;
  const int64_t *labels, *slots;
  const void *weights, *targets;
  MarginParameters margin;
  bool straight_through;
  double scale, label_smoothing;
  void *loss, *max_factor;
  float* fault;
  int64_t *cause, *draws;

  PYSHARD_INLINE WorkSize size() const { return {1, 0}; }

  PYSHARD_INLINE bool is_counted(int64_t sample) const { return slots[sample] != kIgnored; }
};

// Clamps x to [low, high]. NaN stays NaN.
template <class Acc>
PYSHARD_INLINE Acc clamped(Acc x, Acc low, Acc high) {
  return x < low ? low : x > high ? high : x;
}

// A function of a sample's cosine with its own centre, and its derivative.
template <class Acc>
struct Dual {
  Acc value, derivative;
};

constexpr double kPi = 3.14159265358979323846;

// Returns arccos, with a derivative of 0 at -1 and 1, where the true derivative is infinite.
template <class Acc>
PYSHARD_INLINE Dual<Acc> angle_of(Acc cosine) {
  constexpr Acc kLimit = 1 - (sizeof(Acc) == 4 ? 0x1p-23 : 0x1p-52);
  const bool is_at_end = cosine <= -kLimit || cosine >= kLimit;
  return {arc_cosine(clamped<Acc>(cosine, -1, 1)),
          is_at_end ? 0 : -1 / square_root((1 - cosine) * (1 + cosine))};
}

template <class Acc>
PYSHARD_INLINE Dual<Acc> combined_margin(const MarginParameters& m, Acc cosine,
                                         bool keeps_falling) {
  if (cosine <= Acc(m.min_cosine)) return {cosine - Acc(m.fallback_margin), 1};
  if (m.m1 == 1 && m.m2 == 0) return {cosine - Acc(m.m3), 1};
  const Dual<Acc> angle = angle_of(cosine);
  const Acc wider = Acc(m.m1) * angle.value + Acc(m.m2);
  const Acc turns = keeps_falling && wider > 0 ? Acc(int64_t(wider / Acc(kPi))) : 0;
  const Acc rest = wider - turns * Acc(kPi);
  return {cosine_of(rest) - 2 * turns - Acc(m.m3), -sine_of(rest) * Acc(m.m1) * angle.derivative};
}

constexpr double kAdaFaceEpsilon = 1e-3;

struct NormStatistics {
  float mean, deviation;
};

template <class Acc>
PYSHARD_INLINE Acc adaface_norm(const CrossEntropy& p, int64_t sample) {
  return clamped<Acc>(p.results.at<Acc>(kNorm, sample), 0.001, 100);
}

template <class Acc>
PYSHARD_INLINE Dual<Acc> adaface_margin(const MarginParameters& m, NormStatistics running,
                                        Acc cosine, Acc norm) {
  const Acc score = (norm - running.mean) / (running.deviation + float(kAdaFaceEpsilon));
  const Acc quality = clamped<Acc>(Acc(m.h) * score, -1, 1);
  const Dual<Acc> angle = angle_of(cosine);
  const Acc moved = angle.value - Acc(m.m2) * quality;
  const Acc kept = clamped<Acc>(moved, kAdaFaceEpsilon, kPi - kAdaFaceEpsilon);
  return {cosine_of(kept) - Acc(m.m2) * (1 + quality),
          kept == moved ? -sine_of(kept) * angle.derivative : 0};
}

// Adds this batch to AdaFace's running statistics, unless a norm is not finite, and returns them.
template <class Acc, class ThreadGroup>
PYSHARD_INLINE NormStatistics update_norm_statistics(const CrossEntropy& p, bool is_faulty,
                                                     const ThreadGroup& group) {
  NormStatistics running{*p.margin.batch_mean, *p.margin.batch_std};
  if (p.margin.momentum == 0 || is_faulty) return running;
  const auto sum = [&](auto f) {
    return group.sum(p.samples, [&](int64_t i) { return p.is_counted(i) ? f(i) : Acc(0); });
  };
  const Acc count = sum([](int64_t) { return Acc(1); });
  const Acc zero_if_finite = sum([&](int64_t i) { return p.results.at<Acc>(kNorm, i) * 0; });
  if (count < 2 || zero_if_finite != 0) return running;

  const Acc mean = sum([&](int64_t i) { return adaface_norm<Acc>(p, i); }) / count;
  const Acc squares = sum([&](int64_t i) {
    const Acc difference = adaface_norm<Acc>(p, i) - mean;
    return difference * difference;
  });
  const Acc momentum = p.margin.momentum;
  running.mean += momentum * (mean - running.mean);
  running.deviation += momentum * (square_root(squares / (count - 1)) - running.deviation);
  if (group.is_leader()) {
    *p.margin.batch_mean = running.mean;
    *p.margin.batch_std = running.deviation;
  }
  return running;
}

// Whether this step, or an earlier one that the host has not heard of, has a fault. Every rank
// comes to the same answer, and the rank that caused a fault records how.
template <class Acc, class ThreadGroup>
PYSHARD_INLINE bool record_fault(const CrossEntropy& p, const ThreadGroup& group) {
  if (!p.fault) return false;
  if (*p.fault != 0) return true;
  const double from_wrong_to_end = group.max(p.samples, [&](int64_t i) {
    return p.slots[i] == kWrongLabel ? double(p.samples - i) : 0.0;
  });
  const Acc shortage =
      group.max(p.ranks, [&](int64_t rank) { return -p.statistics.sampled<Acc>(rank); });
  if (from_wrong_to_end <= 0 && shortage <= 0) return false;
  if (!group.is_leader()) return true;

  *p.fault = NAN;
  const int64_t wrong = p.samples - int64_t(from_wrong_to_end);
  if (p.own_start <= wrong && wrong < p.own_stop) {
    p.cause[kKind] = kLabelFault;
    p.cause[kLabel] = p.labels[wrong];
  } else if (p.statistics.sampled<Acc>(p.rank) < 0) {
    p.cause[kKind] = kCapacityFault;
  }
  return true;
}

template <class Acc>
PYSHARD_INLINE Dual<Acc> target_of(const CrossEntropy& p, NormStatistics running, int64_t i) {
  const Acc cosine = p.results.at<Acc>(kPositiveCosine, i);
  Dual<Acc> target;
  if (p.targets) {
    target = {row_of<Acc>(p.targets)[i], 0};  // Autograd knows the derivative.
  } else if (p.margin.batch_mean) {
    target = adaface_margin(p.margin, running, cosine, adaface_norm<Acc>(p, i));
  } else {
    target = combined_margin(p.margin, cosine, p.margin.keeps_falling && !p.straight_through);
  }
  if (p.straight_through) target.derivative = 1;
  return target;
}

// Writes a sample's loss and its gradients. `share` is the sample's weight in the mean, and
// `smoothing_share` is one over the number of classes that all ranks have sampled.
template <class Acc>
PYSHARD_INLINE Acc sample_loss(const CrossEntropy& p, int64_t i, Dual<Acc> target, Acc share,
                               Acc smoothing_share) {
  const Acc scale = p.scale, smoothing = p.label_smoothing * p.scale;
  // The loss is softplus(excess), and the other classes' probability is its sigmoid.
  const Acc excess = p.results.at<Acc>(kNegativeLse, i) - scale * target.value;
  const Acc small = exponential(excess > 0 ? -excess : excess);
  const Acc negative_probability = (excess > 0 ? 1 : small) / (1 + small);
  Acc loss = (excess > 0 ? excess : 0) + logarithm_of_1_plus(small);
  if (smoothing != 0) {
    // Smoothing moves part of the target from the sample's own logit to the mean of all.
    Acc all = target.value - p.results.at<Acc>(kPositiveCosine, i);
    for (int64_t rank = 0; rank < p.ranks; ++rank) all += p.statistics.at<Acc>(kCosineSum, i, rank);
    loss += smoothing * (target.value - all * smoothing_share);
  }

  const Acc sum_grad = -share * smoothing * smoothing_share;
  const Acc target_grad = share * (smoothing - scale * negative_probability) + sum_grad;
  p.results.at<Acc>(kSampleLoss, i) = loss;
  p.results.at<Acc>(kLseGrad, i) = share * scale * negative_probability;
  p.results.at<Acc>(kCosineGrad, i) = target_grad * target.derivative - sum_grad;
  p.results.at<Acc>(kTargetGrad, i) = target_grad;
  p.results.at<Acc>(kSumGrad, i) = sum_grad;
  return loss;
}

template <class Acc, class ThreadGroup>
PYSHARD_INLINE void run_single_group(const CrossEntropy& p, const ThreadGroup& group) {
  const bool is_faulty = p.samples > 0 && record_fault<Acc>(p, group);
  NormStatistics running{};
  if (p.margin.batch_mean) running = update_norm_statistics<Acc>(p, is_faulty, group);
  const auto weight_of = [&](int64_t i) {
    return !p.is_counted(i) ? 0 : p.weights ? row_of<Acc>(p.weights)[i] : Acc(1);
  };
  Acc total_weight = group.sum(p.samples, weight_of);
  if (total_weight == 0) total_weight = 1;
  const Acc classes =
      group.sum(p.ranks, [&](int64_t rank) { return p.statistics.sampled<Acc>(rank); });

  const Acc total = group.sum(p.samples, [&](int64_t i) {
    if (is_faulty || !p.is_counted(i)) {
      for (int row = kSampleLoss; row < kResults; ++row) p.results.at<Acc>(Result(row), i) = 0;
      if (is_faulty) p.results.at<Acc>(kSampleLoss, i) = NAN;
      return Acc(0);
    }
    const Acc weight = weight_of(i);
    return weight * sample_loss(p, i, target_of<Acc>(p, running, i), weight / total_weight,
                                1 / max_of<Acc>(classes, 1));
  });
  const Acc max_factor = group.max(p.samples, [&](int64_t i) {
    const Acc factor = p.results.factor(i, p.statistics.at<Acc>(kRowMax, i, p.rank));
    return max_of(factor, -factor);
  });

  if (!group.is_leader()) return;
  *row_of<Acc>(p.loss) = is_faulty ? Acc(NAN) : total / total_weight;
  *row_of<Acc>(p.max_factor) = max_of(max_factor, Acc(1e-30));
  if (p.draws && !is_faulty) ++*p.draws;
}

}  // namespace pyshard
