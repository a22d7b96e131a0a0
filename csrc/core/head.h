// The arguments of the ops between the head's matrix products. pyshard/head/ops.py says what each
// op computes, and the shape of each array. All arrays are contiguous.
#pragma once

#include "core/dtype.h"

namespace pyshard {

// The dtypes of the stored centres and of the matrix products. Other arrays are AccType<Stored>.
struct Precision {
  Scalar stored, compute;
};

// Calls `f(stored, compute)` with values of those types.
template <class F>
void visit_precision(Precision precision, F&& f) {
  const auto with_compute = [&](auto stored) {
    if (precision.compute == Scalar::kFloat32) f(stored, float{});
    if (precision.compute == Scalar::kFloat16) f(stored, Float16{});
    if (precision.compute == Scalar::kBFloat16) f(stored, BFloat16{});
  };
  if (precision.stored == Scalar::kFloat64) f(double{}, double{});
  if (precision.stored == Scalar::kFloat32) with_compute(float{});
  if (precision.stored == Scalar::kBFloat16) with_compute(BFloat16{});
}

// Returns row `row` of a matrix, or a whole vector.
template <class T>
PYSHARD_INLINE T* row_of(void* matrix, int64_t row = 0, int64_t width = 0) {
  return static_cast<T*>(matrix) + row * width;
}
template <class T>
PYSHARD_INLINE const T* row_of(const void* matrix, int64_t row = 0, int64_t width = 0) {
  return static_cast<const T*>(matrix) + row * width;
}

// Returns 1 / norm, bounded so that a zero vector normalizes to zero. NaN stays NaN.
template <class Acc>
PYSHARD_INLINE Acc inverse_of_norm(Acc norm) {
  constexpr Acc kMinNorm = 1e-12;
  return 1 / (norm < kMinNorm ? kMinNorm : norm);
}

// Each class has `sub_centres` adjacent centres, and takes as many adjacent slots if it is sampled.
// Returns which of those groups a centre or a slot is in. A GPU divides slowly.
PYSHARD_INLINE int64_t group_of(int64_t position, int64_t sub_centres) {
  return sub_centres == 1 ? position : position / sub_centres;
}

// Returns the centre in a slot. For padding, that is a number past the last centre.
PYSHARD_INLINE int64_t centre_in(int64_t slot, const int64_t* index, int64_t sub_centres) {
  if (!index) return slot;
  const int64_t group = group_of(slot, sub_centres);
  return slot + (index[group] - group) * sub_centres;
}

// This rank's centres, and which of them a step looks at.
struct SampledCentres {
  const void* weight;
  const int64_t* index;  // Ascending classes, and then padding. Null is every class.
  int64_t num_classes, sub_centres, width;

  PYSHARD_INLINE bool is_padding(int64_t slot) const {
    return centre_in(slot, index, sub_centres) >= num_classes * sub_centres;
  }

  template <class Stored>
  PYSHARD_INLINE const Stored* row(int64_t slot) const {
    return row_of<Stored>(weight, centre_in(slot, index, sub_centres), width);
  }
};

// Whether a sub-centre takes its class's place from those before it. NaN does, and so is noticed.
template <class Acc>
PYSHARD_INLINE bool is_nearer_sub_centre(Acc cosine, Acc best) {
  return (cosine > best) | (cosine != cosine);
}

// The entries of `reweighting`. A threshold for each sample follows them.
enum ReweightingEntry { kConstant, kLinear, kQuadratic, kHeadroom, kThresholds };

// What a sample makes of its negative cosines. One above the threshold counts as a polynomial.
template <class Acc>
struct Reweighting {
  Acc threshold, constant, linear, quadratic, headroom;

  PYSHARD_INLINE Acc value(Acc cosine) const {
    return cosine > threshold ? constant + (linear + quadratic * cosine) * cosine : cosine;
  }

  PYSHARD_INLINE Acc derivative(Acc cosine) const {
    return cosine > threshold ? linear + 2 * quadratic * cosine : 1;
  }
};

// In place of a Reweighting, for a margin that leaves the negative cosines alone.
template <class Acc>
struct NoReweighting {
  static constexpr Acc headroom = 0;

  PYSHARD_INLINE Acc value(Acc cosine) const { return cosine; }
  PYSHARD_INLINE Acc derivative(Acc) const { return 1; }
};

// The slot of a sample whose class is not among this rank's.
constexpr int64_t kOtherRank = -1, kIgnored = -2, kWrongLabel = -3;

// Column `k`'s part in the checksum of a centre, whose parts can be added in any order. The square
// keeps changes of sign, or of order, from cancelling.
template <class Stored>
PYSHARD_INLINE uint64_t checksum_term(Stored value, int k) {
  const uint32_t bits =
      bit_cast<uint32_t>(to_float(value)) ^ static_cast<uint32_t>(k) * 0x9e3779b1u;
  return uint64_t{bits} * bits;
}

enum Statistic { kRowMax, kSumExp, kCosine, kCosineSum, kBest, kClassHigh, kClassLow, kStatistics };
// A class's number is stored in two parts, so that a float holds each exactly.
constexpr int64_t kClassBase = 1 << 20;

// Each rank's count of sampled classes, and then the first `rows` kinds of Statistic per sample.
struct RankStatistics {
  void* data;
  int64_t rows, samples;

  PYSHARD_INLINE bool has_nearest() const { return rows == kStatistics; }

  template <class Acc>
  PYSHARD_INLINE Acc& sampled(int64_t rank = 0) const {
    return *row_of<Acc>(data, rank, 1 + rows * samples);
  }

  template <class Acc>
  PYSHARD_INLINE Acc& at(Statistic which, int64_t sample, int64_t rank = 0) const {
    return (&sampled<Acc>(rank))[1 + which * samples + sample];
  }
};

enum Result {
  kNorm,
  kNegativeLse,
  kPositiveCosine,
  kSampleLoss,
  kLseGrad,
  kCosineGrad,
  kTargetGrad,
  kSumGrad,
  kResults
};

// A row of each kind of Result, with a number for each sample.
struct SampleResults {
  void* data;
  int64_t samples;

  template <class Acc>
  PYSHARD_INLINE Acc& at(Result which, int64_t sample) const {
    return row_of<Acc>(data, which, samples)[sample];
  }

  // Returns the factor that turns exp(logit - tile_max) into the loss's gradient by that cosine.
  template <class Acc>
  PYSHARD_INLINE Acc factor(int64_t sample, Acc tile_max) const {
    const Acc lse = at<Acc>(kNegativeLse, sample);
    return at<Acc>(kLseGrad, sample) * (lse == -Acc(INFINITY) ? 0 : exponential(tile_max - lse));
  }
};

enum Factor { kOfProduct, kOfCentre, kFactors };

// The centres' gradient after 16-bit products. It is float32 only once someone asks for that.
struct FactoredGradient {
  const void *products, *centres;
  const int64_t* checksums;
  const float *inverse_norms, *smoothing_grad;
  float *factors, *label_rows;
  int64_t* label_positions;
};

// Computes a row of a FactoredGradient whose class is not a label of the batch.
struct RowFactors {
  float of_product, of_centre, inverse_norm;
  const float* smoothing_grad;

  PYSHARD_INLINE RowFactors(const FactoredGradient& gradient, int64_t slot)
      : of_product(gradient.factors[slot * kFactors + kOfProduct]),
        of_centre(gradient.factors[slot * kFactors + kOfCentre]),
        inverse_norm(gradient.inverse_norms[slot]),
        smoothing_grad(gradient.smoothing_grad) {}

  template <class Compute>
  PYSHARD_INLINE float value(int64_t k, Compute product, Compute centre) const {
    const float sum = of_product * to_float(product) + of_centre * to_float(centre);
    return smoothing_grad ? sum + inverse_norm * smoothing_grad[k] : sum;
  }
};

// The next four ops move nearly all the bytes, so the CPU and CUDA each have their own loops.

struct GatherCentres {
  Precision precision;
  SampledCentres centres;
  int64_t first_slot, count, padded;
  void *out, *inverse_norms;
  int64_t* checksums;

  WorkSize size() const { return {padded, 8 * centres.width}; }

  PYSHARD_INLINE bool has_centre(int64_t i) const {
    return i < count && !centres.is_padding(first_slot + i);
  }
};

struct Exponentiate {
  Precision precision;
  int64_t samples, first_slot, count, padded, sub_centres;
  const int64_t* sampled;
  double scale, filter_threshold;
  const void* reweighting;
  const int64_t* slots;
  void *logits, *row_max;
  RankStatistics statistics;  // With no data and no rows, if the tile has been counted before.
  const int64_t* index;
  int64_t first_class;

  WorkSize size() const { return {samples, 8 * padded}; }

  // How many of the columns are not padding.
  PYSHARD_INLINE int64_t columns() const {
    if (!sampled) return count;
    return max_of<int64_t>(min_of(count, *sampled * sub_centres - first_slot), 0);
  }

  // Returns the first column of the sample's label, or `columns()` if another tile has the label.
  PYSHARD_INLINE int64_t positive_column(int64_t sample) const {
    const int64_t column = slots[sample] - first_slot;
    if (column < 0 || column >= columns()) return columns();
    return group_of(column, sub_centres) * sub_centres;
  }

  PYSHARD_INLINE bool reweights() const { return reweighting || filter_threshold != 0; }

  // `kReweights` must be `reweights()`.
  template <class Acc, bool kReweights>
  PYSHARD_INLINE auto reweighting_of(int64_t sample) const {
    if constexpr (kReweights) {
      const Acc* r = row_of<Acc>(reweighting);
      if (!r) return Reweighting<Acc>{Acc(filter_threshold), 0, 0, 0, 0};
      return Reweighting<Acc>{r[kThresholds + sample], r[kConstant], r[kLinear], r[kQuadratic],
                              r[kHeadroom]};
    } else {
      return NoReweighting<Acc>{};
    }
  }

  template <class Acc>
  PYSHARD_INLINE bool is_nearer(int64_t sample, Acc cosine) const {
    return cosine > statistics.at<Acc>(kBest, sample);
  }

  template <class Acc>
  PYSHARD_INLINE void record_nearest(int64_t sample, Acc cosine, int64_t column) const {
    const int64_t group = group_of(first_slot + column, sub_centres);
    const int64_t number = first_class + (index ? index[group] : group);
    statistics.at<Acc>(kBest, sample) = cosine;
    statistics.at<Acc>(kClassHigh, sample) = Acc(number / kClassBase);
    statistics.at<Acc>(kClassLow, sample) = Acc(number % kClassBase);
  }

  template <class Acc>
  PYSHARD_INLINE void record(int64_t sample, Acc tile_max, Acc sum) const {
    if (row_max) row_of<Acc>(row_max)[sample] = tile_max;
    if (!statistics.data) return;
    Acc& running_max = statistics.at<Acc>(kRowMax, sample);
    Acc& running_sum = statistics.at<Acc>(kSumExp, sample);
    const Acc new_max = max_of(running_max, tile_max);
    running_sum =
        running_sum * exponential(running_max - new_max) + sum * exponential(tile_max - new_max);
    running_max = new_max;
  }
};

struct CentresBackward {
  Precision precision;
  int64_t first_slot, count, width;
  const void *product, *inverse_norms, *d_loss, *max_factor, *smoothing_grad;
  void *centres, *row_norms;
  // For 16-bit products.
  float* factors;
  int64_t* label_positions;

  WorkSize size() const { return {count, 12 * width}; }

  // A row's gradient is `inverse * tangent`, where
  // tangent = of_product * product + common - radial * centre.
  template <class Acc>
  PYSHARD_INLINE void record(int64_t row, Acc inverse, Acc of_product, Acc radial,
                             Acc tangent_squares) const {
    const int64_t slot = first_slot + row;
    row_of<Acc>(row_norms)[slot] = inverse * square_root(tangent_squares);
    if (!factors) return;
    factors[slot * kFactors + kOfProduct] = inverse * of_product;
    factors[slot * kFactors + kOfCentre] = -inverse * radial;
    label_positions[slot] = -1;
  }
};

struct UpdateTopK {
  Precision precision;
  int64_t samples, count, padded, sub_centres, k, first_class;
  void *logits, *cosines;
  int64_t* classes;

  WorkSize size() const { return {samples, 4 * padded}; }

  // Returns the value that a cosine must exceed to enter the top k.
  template <class Acc>
  PYSHARD_INLINE Acc threshold(int64_t sample) const {
    return *row_of<Acc>(cosines, sample, k);
  }

  // Takes the place of the farthest class, which is the root of the sample's heap.
  template <class Acc>
  PYSHARD_INLINE void keep(int64_t sample, Acc cosine, int64_t column) const {
    Acc* values = row_of<Acc>(cosines, sample, k);
    int64_t* numbers = classes + sample * k;
    const int64_t number = first_class + group_of(column, sub_centres);
    const auto is_farther = [&](int64_t place, Acc value, int64_t other) {
      return values[place] < value || (values[place] == value && numbers[place] > other);
    };
    int64_t place = 0;
    for (int64_t child = 1; child < k; place = child, child = 2 * place + 1) {
      if (child + 1 < k && is_farther(child + 1, values[child], numbers[child])) ++child;
      if (!is_farther(child, cosine, number)) break;
      values[place] = values[child];
      numbers[place] = numbers[child];
    }
    values[place] = cosine;
    numbers[place] = number;
  }
};

// The remaining ops are small, and are written once, in sample_ops.h.

struct SampleOp {
  Precision precision;
  int64_t samples, width;

  PYSHARD_INLINE WorkSize size() const { return {samples, 8 * width}; }
};

struct PrepareBatch : SampleOp {
  const void* embeddings;
  const int64_t *labels, *sampled;
  SampledCentres centres;
  int64_t capacity, first_class, all_classes, ignore_index;
  bool ignores;
  double scale;
  int64_t* slots;
  void *normalized, *normalized_compute;
  SampleResults results;
  RankStatistics statistics;
};

struct CombineRanks : SampleOp {
  int64_t ranks;
  RankStatistics statistics;
  SampleResults results;
  int64_t* predictions;
};

// A tile's share of the gradient of the samples' unit vectors, if `product` is not null.
struct TileProduct {
  const void *product, *row_max;
  bool is_first;
};

struct TileBackward : SampleOp {
  SampleResults results;
  TileProduct last;
  void* d_normalized;
  const void *normalized, *row_max, *max_factor;
  void* scaled_embeddings;
};

struct EmbeddingsBackward : SampleOp {
  SampleResults results;
  TileProduct last;
  void* d_normalized;
  SampledCentres centres;
  const int64_t* slots;
  const void *normalized, *centre_sum, *d_loss, *d_cosines, *d_norms;
  double factor;
};

struct AddPositiveGradient : SampleOp {
  SampleResults results;
  SampledCentres centres;
  const int64_t* slots;
  const void *normalized, *d_loss, *d_cosines;
  void *rows, *row_norms;
  FactoredGradient factored;  // For 16-bit products, in place of `rows`.
};

// In this op, `samples` counts the slots.
struct ExpandGradient : SampleOp {
  FactoredGradient factored;
  float* rows;
};

}  // namespace pyshard
