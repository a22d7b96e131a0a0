// The head's small passes, each for one sample, written once for every back end.
//
// A `Team` is the threads that share a sample: a warp, or one processor thread. It provides:
//
//   each(n, f)               f(i) for every i below n. A thread gets the same i in every call.
//   sum(n, f), max(n, f)     of f(i), on all its threads
//   find(start, n, f)        the first i from start on for which f(i) holds, or n
//   is_leader()              true on one of its threads
#pragma once

#include "core/head.h"

namespace pyshard {

template <class Team, class T>
PYSHARD_INLINE RealFor<T> norm_of(const Team& team, const T* row, int64_t width) {
  return square_root(team.sum(width, [&](int64_t k) { return widened(row[k]) * widened(row[k]); }));
}

template <class Team, class A, class B>
PYSHARD_INLINE RealFor<A> dot(const Team& team, const A* a, const B* b, int64_t width) {
  return team.sum(width, [&](int64_t k) { return widened(a[k]) * widened(b[k]); });
}

template <class Stored, class Narrow, class Team>
PYSHARD_INLINE void run_sample(const PrepareSamples& p, int64_t i, const Team& team) {
  using Real = RealFor<Stored>;
  const Real* embedding = row_of<Real>(p.embeddings, i, p.width);
  Real* unit = row_of<Real>(p.units, i, p.width);
  Narrow* narrow_unit = row_of<Narrow>(p.narrow_units, i, p.width);
  const Real norm = norm_of(team, embedding, p.width), inverse = inverse_of_norm(norm);
  team.each(p.width, [&](int64_t k) {
    const Real value = embedding[k] * inverse;
    unit[k] = value;
    narrow_unit[k] = convert<Narrow>(value);
  });

  const int64_t label = p.labels[i];
  const bool is_ours = label >= p.first_class && label < p.first_class + p.num_classes;
  const int64_t own = is_ours ? label - p.first_class : -1;
  Real cosine = 0;
  if (is_ours) {
    const Stored* centre = row_of<Stored>(p.weight, own, p.width);
    cosine = dot(team, unit, centre, p.width) * inverse_of_norm(norm_of(team, centre, p.width));
  }

  if (!team.is_leader()) return;
  p.classes[i] = own;
  p.slots[i] = is_ours && p.index ? first_not_below(p.index, p.sampled, own) : own;
  row_of<Real>(p.norms)[i] = norm;
  row_of<Real>(p.inverse_norms)[i] = inverse;
  row_of<Real>(p.statistics, kPeak, p.samples)[i] = -p.scale;
  row_of<Real>(p.statistics, kSum, p.samples)[i] = 0;
  row_of<Real>(p.statistics, kCosine, p.samples)[i] = cosine;
}

template <class Stored, class Narrow, class Team>
PYSHARD_INLINE void run_sample(const CombineRanks& p, int64_t i, const Team& team) {
  using Real = RealFor<Stored>;
  const auto of = [&](int64_t rank, Statistic which) {
    return row_of<Real>(p.statistics, rank * kStatistics + which, p.samples)[i];
  };
  const Real peak = team.max(p.ranks, [&](int64_t rank) { return of(rank, kPeak); });
  const Real sum = team.sum(
      p.ranks, [&](int64_t rank) { return of(rank, kSum) * exponential(of(rank, kPeak) - peak); });
  const Real cosine = team.sum(p.ranks, [&](int64_t rank) { return of(rank, kCosine); });
  if (!team.is_leader()) return;
  row_of<Real>(p.others)[i] = peak + logarithm(sum);
  row_of<Real>(p.cosines)[i] = cosine;
}

// One team takes all the samples.
template <class Stored, class Narrow, class Team>
PYSHARD_INLINE void run_sample(const TileFactors& p, int64_t, const Team& team) {
  using Real = RealFor<Stored>;
  const Real largest = team.max(p.samples, [&](int64_t i) {
    const Real others = row_of<Real>(p.others)[i];
    const bool has_others = others != -Real(INFINITY);
    const Real share = has_others ? exponential(row_of<Real>(p.peaks)[i] - others) : 0;
    const Real factor = row_of<Real>(p.d_others)[i] * Real(p.scale) * share;
    row_of<Real>(p.factors)[i] = factor;
    return max_of(factor, -factor);
  });
  if (team.is_leader()) *row_of<Real>(p.largest) = max_of(largest, Real(1e-30));
}

template <class Stored, class Narrow, class Team>
PYSHARD_INLINE void run_sample(const StartUnitGradient& p, int64_t i, const Team& team) {
  using Real = RealFor<Stored>;
  Real* d_unit = row_of<Real>(p.d_units, i, p.width);
  if (p.classes[i] < 0) return team.each(p.width, [&](int64_t k) { d_unit[k] = 0; });
  const Stored* centre = row_of<Stored>(p.weight, p.classes[i], p.width);
  const Real inverse = inverse_of_norm(norm_of(team, centre, p.width));
  const Real factor = row_of<Real>(p.d_cosines)[i] * inverse;
  team.each(p.width, [&](int64_t k) { d_unit[k] = factor * widened(centre[k]); });
}

template <class Stored, class Narrow, class Team>
PYSHARD_INLINE void run_sample(const AddUnitGradient& p, int64_t i, const Team& team) {
  using Real = RealFor<Stored>;
  const Narrow* product = row_of<Narrow>(p.product, i, p.width);
  Real* d_unit = row_of<Real>(p.d_units, i, p.width);
  const Real factor = row_of<Real>(p.factors)[i];
  team.each(p.width, [&](int64_t k) { d_unit[k] += factor * widened(product[k]); });
}

template <class Stored, class Narrow, class Team>
PYSHARD_INLINE void run_sample(const WeighUnits& p, int64_t i, const Team& team) {
  using Real = RealFor<Stored>;
  const Real* unit = row_of<Real>(p.units, i, p.width);
  Narrow* out = row_of<Narrow>(p.out, i, p.width);
  const Real factor = row_of<Real>(p.factors)[i] / *row_of<Real>(p.largest);
  team.each(p.width, [&](int64_t k) { out[k] = convert<Narrow>(factor * unit[k]); });
}

// A class's first sample adds the shares of all its samples. That needs no atomic addition, so
// the result is the same in every run.
template <class Stored, class Narrow, class Team>
PYSHARD_INLINE void run_sample(const AddOwnGradient& p, int64_t i, const Team& team) {
  using Real = RealFor<Stored>;
  const int64_t own = p.classes[i];
  const auto is_same_class = [&](int64_t j) { return p.classes[j] == own; };
  if (own < 0 || team.find(0, i, is_same_class) < i) return;

  const Stored* centre = row_of<Stored>(p.weight, own, p.width);
  const Real inverse = inverse_of_norm(norm_of(team, centre, p.width));
  Real* row = row_of<Real>(p.rows, p.slots[i], p.width);
  for (int64_t j = i; j < p.samples; j = team.find(j + 1, p.samples, is_same_class)) {
    const Real* unit = row_of<Real>(p.units, j, p.width);
    const Real radial = dot(team, unit, centre, p.width) * inverse * inverse;
    const Real factor = row_of<Real>(p.d_cosines)[j] * inverse;
    team.each(p.width,
              [&](int64_t k) { row[k] += factor * (unit[k] - radial * widened(centre[k])); });
  }
  const Real norm = norm_of(team, row, p.width);
  if (team.is_leader()) row_of<Real>(p.row_norms)[p.slots[i]] = norm;
}

template <class Stored, class Narrow, class Team>
PYSHARD_INLINE void run_sample(const AddCommonGradient& p, int64_t i, const Team& team) {
  using Real = RealFor<Stored>;
  const Stored* centre = p.centres.row<Stored>(i);
  const Real* d_unit = row_of<Real>(p.d_unit);
  Real* row = row_of<Real>(p.rows, i, p.width);
  const Real inverse = inverse_of_norm(norm_of(team, centre, p.width));
  const Real radial = dot(team, d_unit, centre, p.width) * inverse * inverse;
  team.each(p.width,
            [&](int64_t k) { row[k] += inverse * (d_unit[k] - radial * widened(centre[k])); });
  const Real norm = norm_of(team, row, p.width);
  if (team.is_leader()) row_of<Real>(p.row_norms)[i] = norm;
}

template <class Stored, class Narrow, class Team>
PYSHARD_INLINE void run_sample(const ProjectEmbeddings& p, int64_t i, const Team& team) {
  using Real = RealFor<Stored>;
  const Real* d_unit = row_of<Real>(p.d_units, i, p.width);
  const Real* unit = row_of<Real>(p.units, i, p.width);
  Real* out = row_of<Real>(p.out, i, p.width);
  const Real radial = dot(team, d_unit, unit, p.width), factor = p.factor;
  const Real inverse = row_of<Real>(p.inverse_norms)[i], d_norm = row_of<Real>(p.d_norms)[i];
  team.each(p.width, [&](int64_t k) {
    out[k] = factor * ((d_unit[k] - radial * unit[k]) * inverse + d_norm * unit[k]);
  });
}

}  // namespace pyshard
