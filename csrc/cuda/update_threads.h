// What each thread of the update kernel does. A warp takes a row, in packs where they are aligned.
#pragma once

#include "core/update.h"
#include "cuda/pack.h"

namespace pyshard::cuda {

constexpr int kWarp = 32;

template <Rule kRule, class T, int N>
PYSHARD_INLINE void update_lane(const Update& u, int64_t visit, int lane) {
  using Real = RealFor<T>;
  int64_t row = visit, slot = visit;
  if (u.index && u.every_row) {
    slot = slot_from(u, row);
    if (slot == u.sampled || u.index[slot] != row) slot = -1;
  } else if (u.index) {
    row = u.index[visit];
  }
  const auto c = narrowed<Real>(u.coefficients);
  const auto seed = static_cast<uint32_t>(hash64(u.key, u.first_class + row));
  for (int64_t column = lane * N; column < u.width; column += kWarp * N) {
    const int64_t offset = (row * u.width + column) * sizeof(T);
    Pack<T, N> values[kAmsGrad]{};
    Pack<Real, N> gradient{};
#pragma unroll
    for (int k = 0; k < kRule; ++k) values[k] = load_pack<T, N>(u.arrays[k] + offset);
    if (slot >= 0)
      gradient = load_pack<Real, N>(u.gradient + (slot * u.width + column) * sizeof(Real));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      update_element<kRule>(c, seed + static_cast<uint32_t>(column + i), gradient.at[i],
                            values[0].at[i], values[1].at[i], values[2].at[i], values[3].at[i]);
    }
#pragma unroll
    for (int k = 0; k < kRule; ++k) store_pack(u.arrays[k] + offset, values[k]);
  }
}

// Calls `f(rule, element, count)`, where `count` names how many elements make a pack.
template <class F>
void visit_update_grid(const Update& u, F&& f) {
  visit_update(u, [&](auto rule, auto element) {
    constexpr int kCount = 16 / sizeof element;
    using Real = RealFor<decltype(element)>;
    bool packs = u.width % kCount == 0 && is_aligned(u.gradient, kCount * sizeof(Real));
    for (int k = 0; k < u.rule; ++k) packs = packs && is_aligned(u.arrays[k], 16);
    packs ? f(rule, element, std::integral_constant<int, kCount>{})
          : f(rule, element, std::integral_constant<int, 1>{});
  });
}

}  // namespace pyshard::cuda
