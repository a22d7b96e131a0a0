// The head's small passes, each for one sample, written once for every back end.
//
// A `Team` is the threads that share some work: a warp, a block, or one processor thread. It has:
//
//   each(n, f)               f(i) for every i below n. A thread gets the same i in every call.
//   sum(n, f), max(n, f)     of f(i), on all its threads
//   find(start, n, f)        the first i from start on for which f(i) holds, or n. Not for a block.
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

PYSHARD_INLINE int64_t slot_of(const PrepareSamples& p, int64_t sample) {
  const int64_t label = p.labels[sample];
  if (p.ignores && label == p.ignore_index) return kIgnored;
  if (label < 0 || label >= p.all_classes) return kWrongLabel;
  const int64_t own = label - p.first_class;
  if (own < 0 || own >= p.centres.num_classes) return kOtherRank;
  if (!p.centres.index) return own;
  // Only a sample that has gone over its capacity lacks a label, and that stops the step.
  const int64_t slot = first_not_below(p.centres.index, p.capacity, own);
  return slot < p.capacity && p.centres.index[slot] == own ? slot : kOtherRank;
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

  const int64_t slot = slot_of(p, i);
  Real cosine = 0;
  if (slot >= 0) {
    const Stored* centre = p.centres.row<Stored>(slot);
    cosine = dot(team, unit, centre, p.width) * inverse_of_norm(norm_of(team, centre, p.width));
  }

  if (!team.is_leader()) return;
  p.slots[i] = slot;
  p.results.at<Real>(kNorm, i) = norm;
  for (int row = 0; row < p.statistics.rows; ++row) p.statistics.at<Real>(Statistic(row), i) = 0;
  p.statistics.at<Real>(kPeak, i) = -p.scale;
  p.statistics.at<Real>(kCosine, i) = cosine;
  if (p.statistics.has_nearest()) p.statistics.at<Real>(kBest, i) = -INFINITY;
  if (i > 0) return;
  const int64_t sampled = p.sampled ? *p.sampled : p.capacity;
  p.statistics.sampled<Real>() = sampled <= p.capacity ? sampled : -1;
}

template <class Stored, class Narrow, class Team>
PYSHARD_INLINE void run_sample(const CombineRanks& p, int64_t i, const Team& team) {
  using Real = RealFor<Stored>;
  const auto of = [&](int64_t rank, Statistic which) {
    return p.statistics.at<Real>(which, i, rank);
  };
  const Real peak = team.max(p.ranks, [&](int64_t rank) { return of(rank, kPeak); });
  const Real sum = team.sum(
      p.ranks, [&](int64_t rank) { return of(rank, kSum) * exponential(of(rank, kPeak) - peak); });
  const Real cosine = team.sum(p.ranks, [&](int64_t rank) { return of(rank, kCosine); });
  if (team.is_leader()) {
    p.results.at<Real>(kNegativeLse, i) = peak + logarithm(sum);
    p.results.at<Real>(kOwnCosine, i) = cosine;
  }
  if (!p.predictions) return;

  const Real best = team.max(p.ranks, [&](int64_t rank) { return of(rank, kBest); });
  const int64_t winner =
      team.find(0, p.ranks - 1, [&](int64_t rank) { return of(rank, kBest) == best; });
  if (!team.is_leader()) return;
  p.predictions[i] = int64_t(of(winner, kClassHigh)) * kClassBase + int64_t(of(winner, kClassLow));
}

// Adds a tile's share to a sample's row of `d_units`, which the first tile finds unfilled.
template <class Narrow, class P, class Team>
PYSHARD_INLINE void add_last_tile(const P& p, int64_t i, const Team& team) {
  using Real = RealFor<Narrow>;
  const Narrow* product = row_of<Narrow>(p.last.product, i, p.width);
  Real* d_unit = row_of<Real>(p.d_units, i, p.width);
  const Real factor = p.results.factor(i, row_of<Real>(p.last.peaks)[i]);
  if (p.last.is_first) {
    team.each(p.width, [&](int64_t k) { d_unit[k] = factor * widened(product[k]); });
  } else {
    team.each(p.width, [&](int64_t k) { d_unit[k] += factor * widened(product[k]); });
  }
}

template <class Stored, class Narrow, class Team>
PYSHARD_INLINE void run_sample(const NextTile& p, int64_t i, const Team& team) {
  using Real = RealFor<Stored>;
  if (p.last.product) add_last_tile<Narrow>(p, i, team);
  if (!p.weighed) return;
  const Real* unit = row_of<Real>(p.units, i, p.width);
  Narrow* out = row_of<Narrow>(p.weighed, i, p.width);
  const Real factor = p.results.factor(i, row_of<Real>(p.peaks)[i]) / *row_of<Real>(p.largest);
  team.each(p.width, [&](int64_t k) { out[k] = convert<Narrow>(factor * unit[k]); });
}

// The gradient of a sample's cosine with its own centre. A user's margin brings a part of it.
template <class Real, class P>
PYSHARD_INLINE Real d_own_cosine(const P& p, int64_t i) {
  const Real native = *row_of<Real>(p.d_loss) * p.results.template at<Real>(kCosineSlope, i);
  return p.d_cosines ? native + row_of<Real>(p.d_cosines)[i] : native;
}

template <class Stored, class Narrow, class Team>
PYSHARD_INLINE void run_sample(const ProjectEmbeddings& p, int64_t i, const Team& team) {
  using Real = RealFor<Stored>;
  Real* d_unit = row_of<Real>(p.d_units, i, p.width);
  if (p.last.product) {
    add_last_tile<Narrow>(p, i, team);
  } else {
    team.each(p.width, [&](int64_t k) { d_unit[k] = 0; });
  }
  if (const Real* centre_sum = row_of<Real>(p.centre_sum)) {
    const Real slope = p.results.at<Real>(kSumSlope, i);
    team.each(p.width, [&](int64_t k) { d_unit[k] += slope * centre_sum[k]; });
  }
  const Real d_loss = *row_of<Real>(p.d_loss);
  if (p.slots[i] >= 0) {
    const Stored* centre = p.centres.row<Stored>(p.slots[i]);
    const Real pull = d_own_cosine<Real>(p, i) * inverse_of_norm(norm_of(team, centre, p.width));
    team.each(p.width,
              [&](int64_t k) { d_unit[k] = d_loss * d_unit[k] + pull * widened(centre[k]); });
  } else {
    team.each(p.width, [&](int64_t k) { d_unit[k] *= d_loss; });
  }

  const Real* unit = row_of<Real>(p.units, i, p.width);
  const Real radial = dot(team, d_unit, unit, p.width);
  const Real factor = Real(p.factor) * inverse_of_norm(p.results.at<Real>(kNorm, i));
  const Real d_norm = p.d_norms ? row_of<Real>(p.d_norms)[i] : 0;
  team.each(p.width, [&](int64_t k) {
    d_unit[k] = factor * (d_unit[k] - radial * unit[k]) + d_norm * unit[k];
  });
}

// Columns [begin, begin + count) of a row of the gradient that is no label's.
template <class Narrow, class Team>
PYSHARD_INLINE void expand_row(const FactoredGradient& gradient, int64_t slot, int64_t width,
                               int64_t begin, int64_t count, float* out, const Team& team) {
  const RowFactors factors(gradient, slot);
  const Narrow* product = row_of<Narrow>(gradient.products, slot, width) + begin;
  const Narrow* centre = row_of<Narrow>(gradient.centres, slot, width) + begin;
  team.each(count, [&](int64_t k) { out[k] = factors.value(begin + k, product[k], centre[k]); });
}

// A class's first sample adds the shares of all its samples. That needs no atomic addition, so
// the result is the same in every run.
template <class Stored, class Narrow, class Team>
PYSHARD_INLINE void run_sample(const AddOwnGradient& p, int64_t i, const Team& team) {
  using Real = RealFor<Stored>;
  const int64_t slot = p.slots[i];
  const auto is_same_class = [&](int64_t j) { return p.slots[j] == slot; };
  if (slot < 0 || team.find(0, i, is_same_class) < i) return;

  Real* row;
  if constexpr (sizeof(Narrow) == 2) {
    row = p.factored.label_rows + i * p.width;
    expand_row<Narrow>(p.factored, slot, p.width, 0, p.width, row, team);
    if (team.is_leader()) p.factored.label_places[slot] = i;
  } else {
    row = row_of<Real>(p.rows, slot, p.width);
  }
  const Stored* centre = p.centres.row<Stored>(slot);
  const Real inverse = inverse_of_norm(norm_of(team, centre, p.width));
  for (int64_t j = i; j < p.samples; j = team.find(j + 1, p.samples, is_same_class)) {
    const Real* unit = row_of<Real>(p.units, j, p.width);
    const Real radial = dot(team, unit, centre, p.width) * inverse * inverse;
    const Real factor = d_own_cosine<Real>(p, j) * inverse;
    team.each(p.width,
              [&](int64_t k) { row[k] += factor * (unit[k] - radial * widened(centre[k])); });
  }
  const Real norm = norm_of(team, row, p.width);
  if (team.is_leader()) row_of<Real>(p.row_norms)[slot] = norm;
}

template <class Stored, class Narrow, class Team>
PYSHARD_INLINE void run_sample(const ExpandGradient& p, int64_t slot, const Team& team) {
  float* row = p.rows + slot * p.width;
  const int64_t place = p.factored.label_places[slot];
  if (place < 0) return expand_row<Narrow>(p.factored, slot, p.width, 0, p.width, row, team);
  const float* whole = p.factored.label_rows + place * p.width;
  team.each(p.width, [&](int64_t k) { row[k] = whole[k]; });
}

}  // namespace pyshard
