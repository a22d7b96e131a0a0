// One optimizer step on a shard whose gradient is given for some of its rows.
#pragma once

#include "core/head.h"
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

// pyshard/head/ops.py explains these, and the fields of the ops below.
template <class Acc>
struct Coefficients {
  Acc lr, gradient_factor, decay;
  Acc keep_first, take_first, keep_second, take_second;
  Acc gradient_share, momentum_share;
  Acc root_correction, eps;
};
constexpr int64_t kCoefficients = sizeof(Coefficients<float>) / sizeof(float);

struct FlagNonFinite {
  Scalar accumulate_dtype;
  int64_t count;
  const void* values;
  const float* found_inf;
  float *skip, *unreported;

  PYSHARD_INLINE WorkSize size() const { return {1, 0}; }
};

template <class Acc, class ThreadGroup>
PYSHARD_INLINE void run_single_group(const FlagNonFinite& p, const ThreadGroup& group) {
  const Acc zero_if_finite =
      group.sum(p.count, [&](int64_t i) { return row_of<Acc>(p.values)[i] * 0; });
  if (!group.is_leader()) return;
  const bool skips = zero_if_finite != 0 || (p.found_inf && *p.found_inf != 0);
  *p.skip = skips;
  if (skips && !p.found_inf) *p.unreported += 1;
}

struct PrepareUpdate {
  Scalar accumulate_dtype;
  Rule rule;
  double lr, weight_decay, momentum, dampening, beta1, beta2, eps;
  bool nesterov, maximize;
  const void *lr_on_device, *factor;
  const float* skip;
  float* step;
  KeyPrefix prefix;
  void* coefficients;
  int64_t* key;

  PYSHARD_INLINE WorkSize size() const { return {1, 0}; }
};

template <class Acc, class ThreadGroup>
PYSHARD_INLINE void run_single_group(const PrepareUpdate& p, const ThreadGroup& group) {
  if (!group.is_leader()) return;
  if (p.step && !(p.skip && *p.skip != 0)) *p.step += 1;
  const double step = p.step ? *p.step : 0;
  if (p.key) *p.key = stream_key(p.prefix, static_cast<uint64_t>(step));

  const double lr = p.lr_on_device ? *row_of<Acc>(p.lr_on_device) : p.lr;
  Coefficients<Acc> c{};
  c.gradient_factor = (p.maximize ? -1 : 1) * (p.factor ? *row_of<Acc>(p.factor) : 1);
  if (p.rule == Rule::kPlainSgd || p.rule == Rule::kMomentumSgd) {
    c.lr = lr;
    c.decay = p.weight_decay;
    c.keep_first = p.momentum;
    c.take_first = 1 - p.dampening;
    c.gradient_share = p.nesterov ? 1 : 0;
    c.momentum_share = p.nesterov ? p.momentum : 1;
  } else {
    c.lr = lr / (1 - pow(p.beta1, step));
    c.decay = 1 - lr * p.weight_decay;
    c.keep_first = p.beta1;
    c.take_first = 1 - p.beta1;
    c.keep_second = p.beta2;
    c.take_second = 1 - p.beta2;
    c.root_correction = 1 / square_root(1 - pow(p.beta2, step));
    c.eps = p.eps;
  }
  *static_cast<Coefficients<Acc>*>(p.coefficients) = c;
}

struct Update {
  Rule rule;
  Precision precision;
  char* arrays[kMaxArrays];   // Each is [rows, width], compact. The centres fill unused places.
  const void* gradient;       // [slots, width], in the type of the arithmetic.
  FactoredGradient factored;  // In its place, if the precision is of 16-bit products.
  const int64_t* index;       // As in SampledCentres.
  // A factored gradient has a row for each sub-centre, and so the arrays are then seen that way.
  // `sampled` counts classes.
  int64_t rows, sampled, sub_centres, width;
  bool every_row;
  const void* coefficients;
  const float* skip;
  const int64_t* key;
  int64_t first_class;

  PYSHARD_INLINE WorkSize size() const {
    return {every_row ? rows : slots(), 4 * width * array_count(rule)};
  }

  PYSHARD_INLINE int64_t slots() const { return sampled * sub_centres; }

  // Returns the slot's row, which for padding is past the last.
  PYSHARD_INLINE int64_t row_in(int64_t slot) const { return centre_in(slot, index, sub_centres); }

  PYSHARD_INLINE int64_t class_of(int64_t row) const { return group_of(row, sub_centres); }

  // Returns a row's slot, or -1 if it is not sampled. `place` is its class's lower bound in
  // `index`.
  PYSHARD_INLINE int64_t slot_of(int64_t row, int64_t place) const {
    if (place == sampled || index[place] != class_of(row)) return -1;
    return row + (place - index[place]) * sub_centres;
  }

  PYSHARD_INLINE bool is_skipped() const { return skip && *skip != 0; }

  // Decides the rounding of a row's first element.
  PYSHARD_INLINE uint32_t seed(int64_t row) const {
    if (!key) return 0;
    const int64_t own = class_of(row), column = (row - own * sub_centres) * width;
    return static_cast<uint32_t>(hash64(*key, first_class + own) + column);
  }
};

// Rounds up with a probability equal to the fraction lost, so that small steps add up.
template <class T, class Acc>
PYSHARD_INLINE T rounded(Acc x, uint32_t noise) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    // A GPU's NaN has every bit of its fraction set, and would carry into the sign.
    const uint32_t bits = x != x ? 0x7fc00000u : bit_cast<uint32_t>(x) + (noise & 0xffffu);
    return {static_cast<uint16_t>(bits >> 16)};
  } else {
    return x;
  }
}

// `seed` differs for each element and step. Arguments beyond the rule's count are not touched.
template <Rule kRule, class T, class Acc>
PYSHARD_INLINE void update_element(const Coefficients<Acc>& c, uint32_t seed, Acc gradient,
                                   T& weight, T& first, T& second, T& max_second) {
  const uint32_t noise = hash32(seed);
  Acc w = convert<Acc>(weight), g = c.gradient_factor * gradient;
  if constexpr (kRule == Rule::kPlainSgd || kRule == Rule::kMomentumSgd) {
    g += c.decay * w;
    if constexpr (kRule == Rule::kMomentumSgd) {
      const Acc m = c.keep_first * convert<Acc>(first) + c.take_first * g;
      first = rounded<T>(m, noise >> 16);
      g = c.gradient_share * g + c.momentum_share * m;
    }
    w -= c.lr * g;
  } else {
    const uint32_t more_noise = hash32(noise);
    const Acc m = c.keep_first * convert<Acc>(first) + c.take_first * g;
    Acc v = c.keep_second * convert<Acc>(second) + c.take_second * g * g;
    first = rounded<T>(m, noise >> 16);
    second = rounded<T>(v, more_noise);
    if constexpr (kRule == Rule::kAmsGrad) {
      const Acc earlier = convert<Acc>(max_second);
      v = v < earlier ? earlier : v;
      max_second = rounded<T>(v, more_noise);
    }
    w = w * c.decay - c.lr * m / (square_root(v) * c.root_correction + c.eps);
  }
  weight = rounded<T>(w, noise);
}

// Calls `f(rule, stored, compute)` with values of types that name the update's rule and precision.
template <class F>
void visit_update(const Update& u, F&& f) {
  visit_precision(u.precision, [&](auto stored, auto compute) {
    const auto try_rule = [&](auto rule) {
      if (u.rule == rule()) f(rule, stored, compute);
    };
    try_rule(std::integral_constant<Rule, Rule::kPlainSgd>{});
    try_rule(std::integral_constant<Rule, Rule::kMomentumSgd>{});
    try_rule(std::integral_constant<Rule, Rule::kAdamW>{});
    try_rule(std::integral_constant<Rule, Rule::kAmsGrad>{});
  });
}

}  // namespace pyshard
