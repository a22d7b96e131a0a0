// The op that decides, before a step's first tile, which negative cosines count for more.
// pyshard/head/ops.py explains the fields.
#pragma once

#include "core/loss.h"

namespace pyshard {

struct PrepareReweighting {
  Scalar accumulate_dtype;
  int64_t samples, ranks;
  RankStatistics statistics;
  const int64_t* slots;
  const float* fault;
  double m2, m3, t, momentum;
  // For CurricularFace, one of these holds `t`.
  float* t_float32;
  double* t_float64;
  void* reweighting;

  PYSHARD_INLINE WorkSize size() const { return {1, 0}; }

  template <class Acc>
  PYSHARD_INLINE Acc positive_cosine(int64_t sample) const {
    Acc cosine = 0;
    for (int64_t rank = 0; rank < ranks; ++rank)
      cosine += statistics.at<Acc>(kCosine, sample, rank);
    return cosine;
  }
};

// Adds this batch to CurricularFace's running mean, unless the step is bad, and returns the mean.
template <class Acc, class T, class ThreadGroup>
PYSHARD_INLINE Acc update_running_mean(const PrepareReweighting& p, T* running,
                                       const ThreadGroup& group) {
  const T before = *running;
  if (p.momentum == 0 || (p.fault && *p.fault != 0)) return before;
  const auto sum = [&](auto f) {
    return group.sum(p.samples, [&](int64_t i) { return p.slots[i] != kIgnored ? f(i) : Acc(0); });
  };
  const Acc count = sum([](int64_t) { return Acc(1); });
  const Acc mean = sum([&](int64_t i) { return p.positive_cosine<Acc>(i); }) / count;
  const Acc wrong_labels = sum([&](int64_t i) { return Acc(p.slots[i] == kWrongLabel); });
  const Acc shortage =
      group.max(p.ranks, [&](int64_t rank) { return -p.statistics.sampled<Acc>(rank); });
  if (mean * 0 != 0 || wrong_labels > 0 || shortage > 0) return before;

  const T after = before + p.momentum * (mean - before);
  if (group.is_leader()) *running = after;
  return after;
}

template <class Acc, class ThreadGroup>
PYSHARD_INLINE void run_single_group(const PrepareReweighting& p, const ThreadGroup& group) {
  Acc* out = row_of<Acc>(p.reweighting);
  group.for_each(p.samples, [&](int64_t i) {
    const Acc cosine = p.positive_cosine<Acc>(i);
    const Acc wider = p.m2 == 0 ? cosine : cosine_of(angle_of(cosine).value + Acc(p.m2));
    out[kThresholds + i] = wider - Acc(p.m3);
  });

  Acc constant = p.t, linear = p.t + 1, quadratic = 0;
  if (p.t_float32 || p.t_float64) {
    constant = 0;
    linear = p.t_float32 ? update_running_mean<Acc>(p, p.t_float32, group)
                         : update_running_mean<Acc>(p, p.t_float64, group);
    quadratic = 1;
  }
  if (!group.is_leader()) return;
  out[kConstant] = constant;
  out[kLinear] = linear;
  out[kQuadratic] = quadratic;
  out[kHeadroom] = logarithm(max_of(linear, -linear) + 2 * quadratic);
}

}  // namespace pyshard
