// One optimizer step on a shard whose gradient is given for some of its rows.
#pragma once

#include "core/random.h"

namespace pyshard {

enum class Rule { kPlainSgd, kMomentumSgd, kAdamW, kAmsGrad };

// The arrays that a rule changes: the centres, and then its state.
constexpr int kMaxArrays = 4;
PYSHARD_INLINE constexpr int array_count(Rule rule) {
  switch (rule) {
    case Rule::kPlainSgd:
      return 1;
    case Rule::kMomentumSgd:
      return 2;
    case Rule::kAdamW:
      return 3;
    default:
      return kMaxArrays;
  }
}

// pyshard/head/passes.py explains these.
template <class Real>
struct Coefficients {
  Real lr, gradient_factor, decay;
  Real keep_first, take_first, keep_second, take_second;
  Real gradient_share, momentum_share;
  Real root_correction, eps;
};

struct Update {
  Rule rule;
  Scalar scalar;
  char* arrays[kMaxArrays];  // Each is [rows, width], compact. The centres fill unused places.
  const char* gradient;      // [sampled, width], in the type of the arithmetic.
  const char* factor;        // One number of that type, which multiplies the gradient, or null.
  const int64_t* index;      // The ascending rows of the gradient, or null if it has them all.
  int64_t rows, sampled, width;
  bool every_row;  // Whether rows with no gradient move too, as if it were zero.
  uint64_t key;    // With the class number, this decides the rounding.
  int64_t first_class;
  Coefficients<double> coefficients;

  PYSHARD_INLINE Size size() const {
    return {every_row ? rows : sampled, 4 * width * array_count(rule)};
  }
};

template <class Real>
PYSHARD_INLINE Coefficients<Real> narrowed(const Update& u) {
  const Coefficients<double>& c = u.coefficients;
  Coefficients<Real> result;
  result.lr = c.lr;
  result.gradient_factor = Real(c.gradient_factor) * (u.factor ? load<Real>(u.factor) : 1);
  result.decay = c.decay;
  result.keep_first = c.keep_first;
  result.take_first = c.take_first;
  result.keep_second = c.keep_second;
  result.take_second = c.take_second;
  result.gradient_share = c.gradient_share;
  result.momentum_share = c.momentum_share;
  result.root_correction = c.root_correction;
  result.eps = c.eps;
  return result;
}

// Rounds up with a probability equal to the fraction lost, so that small steps add up.
template <class T, class Real>
PYSHARD_INLINE T rounded(Real x, uint32_t noise) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    // A GPU's NaN has every bit of its fraction set, and would carry into the sign.
    const uint32_t bits = x != x ? 0x7fc00000u : bit_cast<uint32_t>(x) + (noise & 0xffffu);
    return {static_cast<uint16_t>(bits >> 16)};
  } else {
    return x;
  }
}

// `seed` differs for each element and step. Arguments beyond the rule's count are not touched.
template <Rule kRule, class T, class Real>
PYSHARD_INLINE void update_element(const Coefficients<Real>& c, uint32_t seed, Real gradient,
                                   T& weight, T& first, T& second, T& peak) {
  const uint32_t noise = hash32(seed);
  Real w = convert<Real>(weight), g = c.gradient_factor * gradient;
  if constexpr (kRule == Rule::kPlainSgd || kRule == Rule::kMomentumSgd) {
    g += c.decay * w;
    if constexpr (kRule == Rule::kMomentumSgd) {
      const Real m = c.keep_first * convert<Real>(first) + c.take_first * g;
      first = rounded<T>(m, noise >> 16);
      g = c.gradient_share * g + c.momentum_share * m;
    }
    w -= c.lr * g;
  } else {
    const uint32_t more_noise = hash32(noise);
    const Real m = c.keep_first * convert<Real>(first) + c.take_first * g;
    Real v = c.keep_second * convert<Real>(second) + c.take_second * g * g;
    first = rounded<T>(m, noise >> 16);
    second = rounded<T>(v, more_noise);
    if constexpr (kRule == Rule::kAmsGrad) {
      const Real highest = convert<Real>(peak);
      v = v < highest ? highest : v;
      peak = rounded<T>(v, more_noise);
    }
    w = w * c.decay - c.lr * m / (square_root(v) * c.root_correction + c.eps);
  }
  weight = rounded<T>(w, noise);
}

// Calls `f(rule, element)` with values of types that name the update's rule and element type.
template <class F>
void visit_update(const Update& u, F&& f) {
  const auto with_rule = [&](auto element) {
    if (u.rule == Rule::kPlainSgd) f(std::integral_constant<Rule, Rule::kPlainSgd>{}, element);
    if (u.rule == Rule::kMomentumSgd)
      f(std::integral_constant<Rule, Rule::kMomentumSgd>{}, element);
    if (u.rule == Rule::kAdamW) f(std::integral_constant<Rule, Rule::kAdamW>{}, element);
    if (u.rule == Rule::kAmsGrad) f(std::integral_constant<Rule, Rule::kAmsGrad>{}, element);
  };
  if (u.scalar == Scalar::kBFloat16) with_rule(BFloat16{});
  if (u.scalar == Scalar::kFloat32) with_rule(float{});
  if (u.scalar == Scalar::kFloat64) with_rule(double{});
}

}  // namespace pyshard
