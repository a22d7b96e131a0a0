// The optimizer's step. A warp takes a row, in packs where they are aligned.
#include "cuda/pack.h"
#include "cuda/runtime.cuh"

namespace pyshard::cuda {
namespace {

constexpr int kBlock = 256;

template <Rule kRule, class T, int N>
__device__ __forceinline__ void update_row(const Update& u, int64_t visit) {
  using Real = RealFor<T>;
  constexpr int kArrays = array_count(kRule);
  int64_t row = visit, slot = visit;
  if (u.index && u.every_row) {
    slot = first_not_below(u.index, u.sampled, row);
    if (slot == u.sampled || u.index[slot] != row) slot = -1;
  } else if (u.index) {
    row = u.index[visit];
  }
  const auto c = narrowed<Real>(u);
  const auto seed = static_cast<uint32_t>(hash64(u.key, u.first_class + row));
  for (int64_t column = lane_number() * N; column < u.width; column += kWarp * N) {
    const int64_t offset = (row * u.width + column) * sizeof(T);
    Pack<T, N> values[kMaxArrays]{};
    Pack<Real, N> gradient{};
#pragma unroll
    for (int k = 0; k < kArrays; ++k) values[k] = load_pack<T, N>(u.arrays[k] + offset);
    if (slot >= 0) {
      gradient = load_pack<Real, N>(u.gradient + (slot * u.width + column) * sizeof(Real));
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      update_element<kRule>(c, seed + static_cast<uint32_t>(column + i), gradient.at[i],
                            values[0].at[i], values[1].at[i], values[2].at[i], values[3].at[i]);
    }
#pragma unroll
    for (int k = 0; k < kArrays; ++k) store_pack(u.arrays[k] + offset, values[k]);
  }
}

template <Rule kRule, class T, int N>
__global__ void __launch_bounds__(kBlock) update_kernel(const __grid_constant__ Update u) {
  for (int64_t i = warp_number(); i < u.size().items; i += warp_count()) {
    update_row<kRule, T, N>(u, i);
  }
}

}  // namespace

void launch(const Update& u, Stream stream) {
  visit_update(u, [&](auto rule, auto element) {
    using T = decltype(element);
    constexpr Rule kRule = decltype(rule)::value;
    constexpr int N = 16 / sizeof(T);
    bool has_packs = u.width % N == 0 && is_aligned(u.gradient, N * sizeof(RealFor<T>));
    for (const char* array : u.arrays) has_packs = has_packs && is_aligned(array, 16);
    launch_kernel(has_packs ? update_kernel<kRule, T, N> : update_kernel<kRule, T, 1>,
                  ceil_div(u.size().items, kBlock / kWarp), kBlock, stream, u);
  });
}

}  // namespace pyshard::cuda
