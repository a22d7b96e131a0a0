// The head's small ops, which work on one sample at a time, written once for the CPU and CUDA.
//
// A `ThreadGroup` is the threads that share some work: a warp, a block, or one CPU thread. It has:
//
//   for_each(n, f)           f(i) for every i below n. A thread gets the same i in every call.
//   sum(n, f), max(n, f)     of f(i), on all its threads
//   find(start, n, f)        the first i from start on for which f(i) holds, or n. Not for a block.
//   is_leader()              true on one of its threads
#pragma once

#include "core/head.h"

namespace pyshard {

template <class ThreadGroup, class T>
PYSHARD_INLINE AccType<T> norm_of(const ThreadGroup& group, const T* row, int64_t width) {
  return square_root(
      group.sum(width, [&](int64_t k) { return widened(row[k]) * widened(row[k]); }));
}

template <class ThreadGroup, class A, class B>
PYSHARD_INLINE AccType<A> dot(const ThreadGroup& group, const A* a, const B* b, int64_t width) {
  return group.sum(width, [&](int64_t k) { return widened(a[k]) * widened(b[k]); });
}

// Returns the first slot of a sample's label.
PYSHARD_INLINE int64_t slot_of(const PrepareBatch& p, int64_t sample) {
  const int64_t label = p.labels[sample];
  if (p.ignores && label == p.ignore_index) return kIgnored;
  if (label < 0 || label >= p.all_classes) return kWrongLabel;
  const int64_t own = label - p.first_class;
  if (own < 0 || own >= p.centres.num_classes) return kOtherRank;
  if (!p.centres.index) return own * p.centres.sub_centres;
  // Only a sample that has gone over its capacity lacks a label, and that stops the step.
  const int64_t place = lower_bound(p.centres.index, p.capacity, own);
  const bool is_sampled = place < p.capacity && p.centres.index[place] == own;
  return is_sampled ? place * p.centres.sub_centres : kOtherRank;
}

template <class Stored, class Compute, class ThreadGroup>
PYSHARD_INLINE void run_sample(const PrepareBatch& p, int64_t i, const ThreadGroup& group) {
  using Acc = AccType<Stored>;
  const Acc* embedding = row_of<Acc>(p.embeddings, i, p.width);
  Acc* normalized = row_of<Acc>(p.normalized, i, p.width);
  Compute* normalized_compute = row_of<Compute>(p.normalized_compute, i, p.width);
  const Acc norm = norm_of(group, embedding, p.width), inverse = inverse_of_norm(norm);
  group.for_each(p.width, [&](int64_t k) {
    const Acc value = embedding[k] * inverse;
    normalized[k] = value;
    normalized_compute[k] = convert<Compute>(value);
  });

  const int64_t first = slot_of(p, i);
  int64_t slot = first;
  Acc cosine = 0;
  for (int64_t k = 0; first >= 0 && k < p.centres.sub_centres; ++k) {
    const Stored* centre = p.centres.row<Stored>(first + k);
    const Acc candidate =
        dot(group, normalized, centre, p.width) * inverse_of_norm(norm_of(group, centre, p.width));
    if (k > 0 && !is_nearer_sub_centre(candidate, cosine)) continue;
    slot = first + k;
    cosine = candidate;
  }

  if (!group.is_leader()) return;
  p.slots[i] = slot;
  p.results.at<Acc>(kNorm, i) = norm;
  for (int row = 0; row < p.statistics.rows; ++row) p.statistics.at<Acc>(Statistic(row), i) = 0;
  p.statistics.at<Acc>(kRowMax, i) = -p.scale;
  p.statistics.at<Acc>(kCosine, i) = cosine;
  if (p.statistics.has_nearest()) p.statistics.at<Acc>(kBest, i) = -INFINITY;
  if (i > 0) return;
  const int64_t sampled = p.sampled ? *p.sampled : p.capacity;
  p.statistics.sampled<Acc>() = sampled <= p.capacity ? sampled : -1;
}

template <class Stored, class Compute, class ThreadGroup>
PYSHARD_INLINE void run_sample(const CombineRanks& p, int64_t i, const ThreadGroup& group) {
  using Acc = AccType<Stored>;
  const auto of = [&](int64_t rank, Statistic which) {
    return p.statistics.at<Acc>(which, i, rank);
  };
  const Acc row_max = group.max(p.ranks, [&](int64_t rank) { return of(rank, kRowMax); });
  const Acc sum = group.sum(p.ranks, [&](int64_t rank) {
    return of(rank, kSumExp) * exponential(of(rank, kRowMax) - row_max);
  });
  const Acc cosine = group.sum(p.ranks, [&](int64_t rank) { return of(rank, kCosine); });
  if (group.is_leader()) {
    p.results.at<Acc>(kNegativeLse, i) = row_max + logarithm(sum);
    p.results.at<Acc>(kPositiveCosine, i) = cosine;
  }
  if (!p.predictions) return;

  const Acc best = group.max(p.ranks, [&](int64_t rank) { return of(rank, kBest); });
  const int64_t winner =
      group.find(0, p.ranks - 1, [&](int64_t rank) { return of(rank, kBest) == best; });
  if (!group.is_leader()) return;
  p.predictions[i] = int64_t(of(winner, kClassHigh)) * kClassBase + int64_t(of(winner, kClassLow));
}

// Adds a tile's share to a sample's row of `d_normalized`, which the first tile finds unfilled.
template <class Compute, class P, class ThreadGroup>
PYSHARD_INLINE void add_last_tile(const P& p, int64_t i, const ThreadGroup& group) {
  using Acc = AccType<Compute>;
  const Compute* product = row_of<Compute>(p.last.product, i, p.width);
  Acc* d_normalized = row_of<Acc>(p.d_normalized, i, p.width);
  const Acc factor = p.results.factor(i, row_of<Acc>(p.last.row_max)[i]);
  if (p.last.is_first) {
    group.for_each(p.width, [&](int64_t k) { d_normalized[k] = factor * widened(product[k]); });
  } else {
    group.for_each(p.width, [&](int64_t k) { d_normalized[k] += factor * widened(product[k]); });
  }
}

template <class Stored, class Compute, class ThreadGroup>
PYSHARD_INLINE void run_sample(const TileBackward& p, int64_t i, const ThreadGroup& group) {
  using Acc = AccType<Stored>;
  if (p.last.product) add_last_tile<Compute>(p, i, group);
  if (!p.scaled_embeddings) return;
  const Acc* normalized = row_of<Acc>(p.normalized, i, p.width);
  Compute* out = row_of<Compute>(p.scaled_embeddings, i, p.width);
  const Acc factor = p.results.factor(i, row_of<Acc>(p.row_max)[i]) / *row_of<Acc>(p.max_factor);
  group.for_each(p.width, [&](int64_t k) { out[k] = convert<Compute>(factor * normalized[k]); });
}

// The gradient of a sample's cosine with its own centre. A user's margin brings a part of it.
template <class Acc, class P>
PYSHARD_INLINE Acc d_positive_cosine(const P& p, int64_t i) {
  const Acc native = *row_of<Acc>(p.d_loss) * p.results.template at<Acc>(kCosineGrad, i);
  return p.d_cosines ? native + row_of<Acc>(p.d_cosines)[i] : native;
}

template <class Stored, class Compute, class ThreadGroup>
PYSHARD_INLINE void run_sample(const EmbeddingsBackward& p, int64_t i, const ThreadGroup& group) {
  using Acc = AccType<Stored>;
  Acc* d_normalized = row_of<Acc>(p.d_normalized, i, p.width);
  if (p.last.product) {
    add_last_tile<Compute>(p, i, group);
  } else {
    group.for_each(p.width, [&](int64_t k) { d_normalized[k] = 0; });
  }
  if (const Acc* centre_sum = row_of<Acc>(p.centre_sum)) {
    const Acc derivative = p.results.at<Acc>(kSumGrad, i);
    group.for_each(p.width, [&](int64_t k) { d_normalized[k] += derivative * centre_sum[k]; });
  }
  const Acc d_loss = *row_of<Acc>(p.d_loss);
  if (p.slots[i] >= 0) {
    const Stored* centre = p.centres.row<Stored>(p.slots[i]);
    const Acc positive_grad =
        d_positive_cosine<Acc>(p, i) * inverse_of_norm(norm_of(group, centre, p.width));
    group.for_each(p.width, [&](int64_t k) {
      d_normalized[k] = d_loss * d_normalized[k] + positive_grad * widened(centre[k]);
    });
  } else {
    group.for_each(p.width, [&](int64_t k) { d_normalized[k] *= d_loss; });
  }

  const Acc* normalized = row_of<Acc>(p.normalized, i, p.width);
  const Acc radial = dot(group, d_normalized, normalized, p.width);
  const Acc factor = Acc(p.factor) * inverse_of_norm(p.results.at<Acc>(kNorm, i));
  const Acc d_norm = p.d_norms ? row_of<Acc>(p.d_norms)[i] : 0;
  group.for_each(p.width, [&](int64_t k) {
    d_normalized[k] = factor * (d_normalized[k] - radial * normalized[k]) + d_norm * normalized[k];
  });
}

// Writes columns [begin, begin + count) of a gradient row whose class is not a label.
template <class Compute, class ThreadGroup>
PYSHARD_INLINE void expand_row(const FactoredGradient& gradient, int64_t slot, int64_t width,
                               int64_t begin, int64_t count, float* out, const ThreadGroup& group) {
  const RowFactors factors(gradient, slot);
  const Compute* product = row_of<Compute>(gradient.products, slot, width) + begin;
  const Compute* centre = row_of<Compute>(gradient.centres, slot, width) + begin;
  group.for_each(count,
                 [&](int64_t k) { out[k] = factors.value(begin + k, product[k], centre[k]); });
}

// A centre's first sample adds the shares of all its samples. That needs no atomic addition, so
// the result is the same in every run.
template <class Stored, class Compute, class ThreadGroup>
PYSHARD_INLINE void run_sample(const AddPositiveGradient& p, int64_t i, const ThreadGroup& group) {
  using Acc = AccType<Stored>;
  const int64_t slot = p.slots[i];
  const auto is_same_centre = [&](int64_t j) { return p.slots[j] == slot; };
  if (slot < 0 || group.find(0, i, is_same_centre) < i) return;

  Acc* row;
  if constexpr (sizeof(Compute) == 2) {
    row = p.factored.label_rows + i * p.width;
    expand_row<Compute>(p.factored, slot, p.width, 0, p.width, row, group);
    if (group.is_leader()) p.factored.label_positions[slot] = i;
  } else {
    row = row_of<Acc>(p.rows, slot, p.width);
  }
  const Stored* centre = p.centres.row<Stored>(slot);
  const Acc inverse = inverse_of_norm(norm_of(group, centre, p.width));
  for (int64_t j = i; j < p.samples; j = group.find(j + 1, p.samples, is_same_centre)) {
    const Acc* normalized = row_of<Acc>(p.normalized, j, p.width);
    const Acc radial = dot(group, normalized, centre, p.width) * inverse * inverse;
    const Acc factor = d_positive_cosine<Acc>(p, j) * inverse;
    group.for_each(p.width, [&](int64_t k) {
      row[k] += factor * (normalized[k] - radial * widened(centre[k]));
    });
  }
  const Acc norm = norm_of(group, row, p.width);
  if (group.is_leader()) row_of<Acc>(p.row_norms)[slot] = norm;
}

template <class Stored, class Compute, class ThreadGroup>
PYSHARD_INLINE void run_sample(const ExpandGradient& p, int64_t slot, const ThreadGroup& group) {
  float* row = p.rows + slot * p.width;
  const int64_t place = p.factored.label_positions[slot];
  if (place < 0) return expand_row<Compute>(p.factored, slot, p.width, 0, p.width, row, group);
  const float* whole = p.factored.label_rows + place * p.width;
  group.for_each(p.width, [&](int64_t k) { row[k] = whole[k]; });
}

}  // namespace pyshard
