// One optimizer step on a shard whose gradient is given for some of its rows.
#pragma once

#include <cmath>

#include "core/random.h"

namespace pyshard {

// Each rule's value is the number of arrays that it changes: the centres, and its state.
enum Rule { kPlainSgd = 1, kMomentumSgd = 2, kAdamW = 3, kAmsGrad = 4 };

template <class Real>
struct Coefficients {
  Real lr;  // For Adam, divided by the first bias correction.
  Real sign;
  Real decay;  // SGD adds this times the weight to the gradient. Adam multiplies the weight by it.
  Real keep[2], take[2];  // state = keep * state + take * gradient, squared for the second.
  Real look_ahead[2];     // SGD moves by this mix of gradient and momentum.
  Real root_correction, eps;
};

struct Update {
  Rule rule;
  Scalar scalar;
  char* arrays[kAmsGrad];  // Each is [rows, width], compact.
  const char* gradient;    // [sampled, width], in the type of the arithmetic.
  const int64_t* index;    // The ascending rows of the gradient, or null if it has them all.
  int64_t rows, sampled, width;
  bool every_row;  // Whether rows with no gradient move too, as if it were zero.
  uint64_t key;    // With the class number, this decides the rounding.
  int64_t first_class;
  Coefficients<double> coefficients;
};

template <class T>
using RealFor = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class Real>
PYSHARD_INLINE Coefficients<Real> narrowed(const Coefficients<double>& c) {
  return {Real(c.lr),
          Real(c.sign),
          Real(c.decay),
          {Real(c.keep[0]), Real(c.keep[1])},
          {Real(c.take[0]), Real(c.take[1])},
          {Real(c.look_ahead[0]), Real(c.look_ahead[1])},
          Real(c.root_correction),
          Real(c.eps)};
}

PYSHARD_INLINE int64_t rows_to_visit(const Update& u) { return u.every_row ? u.rows : u.sampled; }

// The first slot of the gradient whose row is not below `row`.
PYSHARD_INLINE int64_t slot_from(const Update& u, int64_t row) {
  int64_t low = 0, high = u.sampled;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    u.index[middle] < row ? low = middle + 1 : high = middle;
  }
  return low;
}

// Rounds up with a probability equal to the fraction lost, so that small steps add up.
template <class T, class Real>
PYSHARD_INLINE T rounded(Real x, uint32_t noise) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<uint16_t>((bit_cast<uint32_t>(x) + (noise & 0xffffu)) >> 16)};
  } else {
    return x;
  }
}

// `seed` differs for each element and step. Arguments beyond the rule's count are not touched.
template <Rule kRule, class T, class Real>
PYSHARD_INLINE void update_element(const Coefficients<Real>& c, uint32_t seed, Real gradient,
                                   T& weight, T& first, T& second, T& peak) {
  const uint32_t noise = hash32(seed);
  Real w = convert<Real>(weight), g = c.sign * gradient;
  if constexpr (kRule < kAdamW) {
    g += c.decay * w;
    if constexpr (kRule == kMomentumSgd) {
      const Real m = c.keep[0] * convert<Real>(first) + c.take[0] * g;
      first = rounded<T>(m, noise >> 16);
      g = c.look_ahead[0] * g + c.look_ahead[1] * m;
    }
    w -= c.lr * g;
  } else {
    const uint32_t more_noise = hash32(noise);
    const Real m = c.keep[0] * convert<Real>(first) + c.take[0] * g;
    Real v = c.keep[1] * convert<Real>(second) + c.take[1] * g * g;
    first = rounded<T>(m, noise >> 16);
    second = rounded<T>(v, more_noise);
    if constexpr (kRule == kAmsGrad) {
      const Real highest = convert<Real>(peak);
      v = v < highest ? highest : v;
      peak = rounded<T>(v, more_noise);
    }
    if constexpr (std::is_same_v<Real, float>) v = sqrtf(v);
    if constexpr (std::is_same_v<Real, double>) v = sqrt(v);
    w = w * c.decay - c.lr * m / (v * c.root_correction + c.eps);
  }
  weight = rounded<T>(w, noise);
}

// Calls `f(rule, element)` with values of types that name the update's rule and element type.
template <class F>
void visit_update(const Update& u, F&& f) {
  const auto with_rule = [&](auto element) {
    if (u.rule == kPlainSgd) f(std::integral_constant<Rule, kPlainSgd>{}, element);
    if (u.rule == kMomentumSgd) f(std::integral_constant<Rule, kMomentumSgd>{}, element);
    if (u.rule == kAdamW) f(std::integral_constant<Rule, kAdamW>{}, element);
    if (u.rule == kAmsGrad) f(std::integral_constant<Rule, kAmsGrad>{}, element);
  };
  if (u.scalar == Scalar::kBFloat16) with_rule(BFloat16{});
  if (u.scalar == Scalar::kFloat32) with_rule(float{});
  if (u.scalar == Scalar::kFloat64) with_rule(double{});
}

}  // namespace pyshard
