// The passes between the head's matrix products. pyshard/head/passes.py says what each computes,
// and the shape of each array. All are compact.
#pragma once

#include "core/dtype.h"

namespace pyshard {

// The types of the centres, and of the products' operands. Other arrays hold RealFor the centres.
struct Precision {
  Scalar stored, narrow;
};

// Calls `f(stored, narrow)` with values of those types.
template <class F>
void visit_precision(Precision precision, F&& f) {
  const auto with_narrow = [&](auto stored) {
    if (precision.narrow == Scalar::kFloat32) f(stored, float{});
    if (precision.narrow == Scalar::kFloat16) f(stored, Float16{});
    if (precision.narrow == Scalar::kBFloat16) f(stored, BFloat16{});
  };
  if (precision.stored == Scalar::kFloat64) f(double{}, double{});
  if (precision.stored == Scalar::kFloat32) with_narrow(float{});
  if (precision.stored == Scalar::kBFloat16) with_narrow(BFloat16{});
}

// Row `row` of a matrix, or a whole vector.
template <class T>
PYSHARD_INLINE T* row_of(void* matrix, int64_t row = 0, int64_t width = 0) {
  return static_cast<T*>(matrix) + row * width;
}
template <class T>
PYSHARD_INLINE const T* row_of(const void* matrix, int64_t row = 0, int64_t width = 0) {
  return static_cast<const T*>(matrix) + row * width;
}

// A zero vector stays zero when it is multiplied by this. NaN stays NaN.
template <class Real>
PYSHARD_INLINE Real inverse_of_norm(Real norm) {
  constexpr Real kMinNorm = 1e-12;
  return 1 / (norm < kMinNorm ? kMinNorm : norm);
}

// This rank's centres, and which of them a step looks at.
struct SampledCentres {
  const void* weight;
  const int64_t* index;  // Ascending rows of `weight`, and then padding. Null is every row.
  int64_t num_classes, width;

  // For a slot of padding, it is `num_classes`.
  PYSHARD_INLINE int64_t class_of(int64_t slot) const { return index ? index[slot] : slot; }

  PYSHARD_INLINE bool is_padding(int64_t slot) const { return class_of(slot) == num_classes; }

  template <class Stored>
  PYSHARD_INLINE const Stored* row(int64_t slot) const {
    return row_of<Stored>(weight, class_of(slot), width);
  }
};

// What stands in place of a sample's slot, if its class is none of this rank's.
constexpr int64_t kOtherRank = -1, kIgnored = -2, kWrongLabel = -3;

// Column `k`'s part in the checksum of a centre, whose parts can be added in any order. The square
// keeps changes of sign, or of order, from cancelling.
template <class Stored>
PYSHARD_INLINE uint64_t checksum_term(Stored value, int k) {
  const uint32_t bits =
      bit_cast<uint32_t>(to_float(value)) ^ static_cast<uint32_t>(k) * 0x9e3779b1u;
  return uint64_t{bits} * bits;
}

enum Statistic { kPeak, kSum, kCosine, kCosineSum, kBest, kClassHigh, kClassLow, kStatistics };
// A class's number is in two parts, each of which a float holds.
constexpr int64_t kClassBase = 1 << 20;

// What each rank finds out: its count of sampled classes, and the first `rows` kinds of Statistic.
struct Statistics {
  void* data;
  int64_t rows, samples;

  PYSHARD_INLINE bool has_nearest() const { return rows == kStatistics; }

  template <class Real>
  PYSHARD_INLINE Real& sampled(int64_t rank = 0) const {
    return *row_of<Real>(data, rank, 1 + rows * samples);
  }

  template <class Real>
  PYSHARD_INLINE Real& at(Statistic which, int64_t sample, int64_t rank = 0) const {
    return (&sampled<Real>(rank))[1 + which * samples + sample];
  }
};

enum Result {
  kNorm,
  kNegativeLse,
  kOwnCosine,
  kSampleLoss,
  kLseSlope,
  kCosineSlope,
  kTargetSlope,
  kSumSlope,
  kResults
};

// A row of each kind of Result, with a number for each sample.
struct Results {
  void* data;
  int64_t samples;

  template <class Real>
  PYSHARD_INLINE Real& at(Result which, int64_t sample) const {
    return row_of<Real>(data, which, samples)[sample];
  }

  // What turns exp(logit - peak) into the loss's gradient by that cosine.
  template <class Real>
  PYSHARD_INLINE Real factor(int64_t sample, Real peak) const {
    const Real lse = at<Real>(kNegativeLse, sample);
    return at<Real>(kLseSlope, sample) * (lse == -Real(INFINITY) ? 0 : exponential(peak - lse));
  }
};

enum Factor { kOfProduct, kOfCentre, kFactors };

// The centres' gradient after 16-bit products. It is float32 only once someone asks for that.
struct FactoredGradient {
  const void *products, *centres;
  const int64_t* checksums;
  const float *inverse_norms, *common;
  float *factors, *label_rows;
  int64_t* label_places;
};

// The rule for one row of it that is no label's.
struct RowFactors {
  float of_product, of_centre, inverse_norm;
  const float* common;

  PYSHARD_INLINE RowFactors(const FactoredGradient& gradient, int64_t slot)
      : of_product(gradient.factors[slot * kFactors + kOfProduct]),
        of_centre(gradient.factors[slot * kFactors + kOfCentre]),
        inverse_norm(gradient.inverse_norms[slot]),
        common(gradient.common) {}

  template <class Narrow>
  PYSHARD_INLINE float value(int64_t k, Narrow product, Narrow centre) const {
    const float sum = of_product * to_float(product) + of_centre * to_float(centre);
    return common ? sum + inverse_norm * common[k] : sum;
  }
};

// These move nearly all the bytes, and are written for each back end.

struct GatherCentres {
  Precision precision;
  SampledCentres centres;
  int64_t first_slot, count, padded;
  void *out, *inverse_norms;
  int64_t* checksums;

  Size size() const { return {padded, 8 * centres.width}; }

  PYSHARD_INLINE bool has_centre(int64_t i) const {
    return i < count && !centres.is_padding(first_slot + i);
  }
};

struct Exponentiate {
  Precision precision;
  int64_t samples, first_slot, count, padded;
  const int64_t* sampled;
  double scale, filter_threshold;
  const int64_t* slots;
  void *logits, *peaks;
  Statistics statistics;  // With no data and no rows, if the tile has been counted before.
  const int64_t* index;
  int64_t first_class;

  Size size() const { return {samples, 8 * padded}; }

  // How many of the columns are classes.
  PYSHARD_INLINE int64_t columns() const {
    return sampled ? max_of<int64_t>(min_of(count, *sampled - first_slot), 0) : count;
  }

  // The sample's own class among the tile's columns, if it is from 0 to `columns()`.
  PYSHARD_INLINE int64_t own_column(int64_t sample) const { return slots[sample] - first_slot; }

  template <class Real>
  PYSHARD_INLINE bool is_nearer(int64_t sample, Real cosine) const {
    return cosine > statistics.at<Real>(kBest, sample);
  }

  template <class Real>
  PYSHARD_INLINE void record_nearest(int64_t sample, Real cosine, int64_t column) const {
    const int64_t slot = first_slot + column, number = first_class + (index ? index[slot] : slot);
    statistics.at<Real>(kBest, sample) = cosine;
    statistics.at<Real>(kClassHigh, sample) = Real(number / kClassBase);
    statistics.at<Real>(kClassLow, sample) = Real(number % kClassBase);
  }

  template <class Real>
  PYSHARD_INLINE void record(int64_t sample, Real peak, Real sum) const {
    if (peaks) row_of<Real>(peaks)[sample] = peak;
    if (!statistics.data) return;
    Real& all_peak = statistics.at<Real>(kPeak, sample);
    Real& all_sum = statistics.at<Real>(kSum, sample);
    const Real highest = max_of(all_peak, peak);
    all_sum = all_sum * exponential(all_peak - highest) + sum * exponential(peak - highest);
    all_peak = highest;
  }
};

struct ProjectCentres {
  Precision precision;
  int64_t first_slot, count, width;
  const void *product, *inverse_norms, *d_loss, *largest, *common;
  void *centres, *row_norms;
  // For 16-bit products.
  float* factors;
  int64_t* label_places;

  Size size() const { return {count, 12 * width}; }

  // A row's gradient is `inverse * tangent`, where
  // tangent = of_product * product + common - radial * centre.
  template <class Real>
  PYSHARD_INLINE void record(int64_t row, Real inverse, Real of_product, Real radial,
                             Real tangent_squares) const {
    const int64_t slot = first_slot + row;
    row_of<Real>(row_norms)[slot] = inverse * square_root(tangent_squares);
    if (!factors) return;
    factors[slot * kFactors + kOfProduct] = inverse * of_product;
    factors[slot * kFactors + kOfCentre] = -inverse * radial;
    label_places[slot] = -1;
  }
};

struct KeepNearest {
  Precision precision;
  int64_t samples, count, padded, k, first_class;
  const void* logits;
  void* cosines;
  int64_t* classes;

  Size size() const { return {samples, 4 * padded}; }

  // What a cosine must exceed to be kept.
  template <class Real>
  PYSHARD_INLINE Real threshold(int64_t sample) const {
    return *row_of<Real>(cosines, sample, k);
  }

  // Takes the place of the farthest class, which is the root of the sample's heap.
  template <class Real>
  PYSHARD_INLINE void keep(int64_t sample, Real cosine, int64_t column) const {
    Real* values = row_of<Real>(cosines, sample, k);
    int64_t* numbers = classes + sample * k;
    const int64_t number = first_class + column;
    const auto is_farther = [&](int64_t place, Real value, int64_t other) {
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

// These are small, and written once, in sample_passes.h.

struct SamplePass {
  Precision precision;
  int64_t samples, width;

  PYSHARD_INLINE Size size() const { return {samples, 8 * width}; }
};

struct PrepareSamples : SamplePass {
  const void* embeddings;
  const int64_t *labels, *sampled;
  SampledCentres centres;
  int64_t capacity, first_class, all_classes, ignore_index;
  bool ignores;
  double scale;
  int64_t* slots;
  void *units, *narrow_units;
  Results results;
  Statistics statistics;
};

struct CombineRanks : SamplePass {
  int64_t ranks;
  Statistics statistics;
  Results results;
  int64_t* predictions;
};

// A tile's share of the gradient of the samples' unit vectors, if `product` is not null.
struct TileProduct {
  const void *product, *peaks;
  bool is_first;
};

struct NextTile : SamplePass {
  Results results;
  TileProduct last;
  void* d_units;
  const void *units, *peaks, *largest;
  void* weighed;
};

struct ProjectEmbeddings : SamplePass {
  Results results;
  TileProduct last;
  void* d_units;
  SampledCentres centres;
  const int64_t* slots;
  const void *units, *centre_sum, *d_loss, *d_cosines, *d_norms;
  double factor;
};

struct AddOwnGradient : SamplePass {
  Results results;
  SampledCentres centres;
  const int64_t* slots;
  const void *units, *d_loss, *d_cosines;
  void *rows, *row_norms;
  FactoredGradient factored;  // For 16-bit products, in place of `rows`.
};

// Its `samples` are the slots.
struct ExpandGradient : SamplePass {
  FactoredGradient factored;
  float* rows;
};

}  // namespace pyshard
