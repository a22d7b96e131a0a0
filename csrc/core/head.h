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

// The centres of one tile.
struct TileCentres {
  const void* weight;
  const int64_t* index;  // Rows of `weight`, or null for its first `count`.
  int64_t count, width;

  template <class Stored>
  PYSHARD_INLINE const Stored* row(int64_t i) const {
    return row_of<Stored>(weight, index ? index[i] : i, width);
  }
};

// The rows of a rank's statistics.
enum Statistic { kPeak, kSum, kCosine, kStatistics };

// The rows of each sample's nearest class so far. Its number is in two parts that a float holds.
enum Nearest { kBest, kClassHigh, kClassLow, kNearest };
constexpr int64_t kClassBase = 1 << 20;

// These three move nearly all the bytes, and are written for each back end.

struct GatherCentres {
  Precision precision;
  TileCentres centres;
  int64_t padded;
  void* out;

  Size size() const { return {padded, 8 * centres.width}; }
};

struct Exponentiate {
  Precision precision;
  int64_t samples, first_slot, count, padded;
  double scale, filter_threshold;
  const int64_t* slots;
  void *logits, *peaks, *statistics;
  // For predictions. `nearest` is null if none are wanted.
  void* nearest;
  const int64_t* index;
  int64_t first_class;

  Size size() const { return {samples, 8 * padded}; }

  // The sample's own class among the tile's columns, if it is from 0 to `count`.
  PYSHARD_INLINE int64_t own_column(int64_t sample) const { return slots[sample] - first_slot; }

  template <class Real>
  PYSHARD_INLINE bool is_nearer(int64_t sample, Real cosine) const {
    return cosine > row_of<Real>(nearest, kBest, samples)[sample];
  }

  template <class Real>
  PYSHARD_INLINE void record_nearest(int64_t sample, Real cosine, int64_t column) const {
    const int64_t number = first_class + (index ? index[column] : first_slot + column);
    row_of<Real>(nearest, kBest, samples)[sample] = cosine;
    row_of<Real>(nearest, kClassHigh, samples)[sample] = Real(number / kClassBase);
    row_of<Real>(nearest, kClassLow, samples)[sample] = Real(number % kClassBase);
  }

  template <class Real>
  PYSHARD_INLINE void record(int64_t sample, Real peak, Real sum) const {
    row_of<Real>(peaks)[sample] = peak;
    if (!statistics) return;
    Real& all_peak = row_of<Real>(statistics, kPeak, samples)[sample];
    Real& all_sum = row_of<Real>(statistics, kSum, samples)[sample];
    const Real highest = max_of(all_peak, peak);
    all_sum = all_sum * exponential(all_peak - highest) + sum * exponential(peak - highest);
    all_peak = highest;
  }
};

struct ProjectCentres {
  Precision precision;
  TileCentres centres;
  const void *product, *largest;
  void *rows, *row_norms;

  Size size() const { return {centres.count, 12 * centres.width}; }
};

// These are small, and written once, in sample_passes.h.

struct SamplePass {
  Precision precision;
  int64_t samples, width;

  PYSHARD_INLINE Size size() const { return {samples, 8 * width}; }
};

struct PrepareSamples : SamplePass {
  const void *embeddings, *weight;
  const int64_t *labels, *index;
  int64_t first_class, num_classes, sampled;
  double scale;
  int64_t *classes, *slots;
  void *units, *narrow_units, *norms, *inverse_norms, *statistics;
};

struct CombineRanks : SamplePass {
  int64_t ranks;
  const void* statistics;
  void *others, *cosines;
};

struct TileFactors : SamplePass {
  double scale;
  const void *d_others, *others, *peaks;
  void *factors, *largest;

  PYSHARD_INLINE Size size() const { return {1, 0}; }
};

struct StartUnitGradient : SamplePass {
  const void *weight, *d_cosines;
  const int64_t* classes;
  void* d_units;
};

struct AddUnitGradient : SamplePass {
  const void *product, *factors;
  void* d_units;
};

struct WeighUnits : SamplePass {
  const void *units, *factors, *largest;
  void* out;
};

struct AddOwnGradient : SamplePass {
  const void *weight, *units, *d_cosines;
  const int64_t *classes, *slots;
  void *rows, *row_norms;
};

// Its `samples` are a tile's centres.
struct AddCommonGradient : SamplePass {
  TileCentres centres;
  const void* d_unit;
  void *rows, *row_norms;
};

struct ProjectEmbeddings : SamplePass {
  double factor;
  const void *d_units, *d_norms, *units, *inverse_norms;
  void* out;
};

}  // namespace pyshard
