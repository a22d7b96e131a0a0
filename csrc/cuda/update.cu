// The optimizer's step. A warp takes a row, in packs where they are aligned.
#include "cuda/pack.h"
#include "cuda/thread_groups.cuh"

namespace pyshard::cuda {
namespace {

constexpr int kBlock = 256;

// A pack of the centres and of each array of their state, at one place in a row.
template <Rule kRule, class T, int N>
struct Packs {
  Pack<T, N> of[array_count(kRule)];

  __device__ __forceinline__ static Packs load(const Update& u, int64_t row, int column) {
    Packs packs;
#pragma unroll
    for (int k = 0; k < array_count(kRule); ++k) {
      packs.of[k] = load_pack<T, N>(row_of<T>(u.arrays[k], row, u.width) + column);
    }
    return packs;
  }

  // `gradient(e)` is that of element e.
  template <class Acc, class Gradient>
  __device__ __forceinline__ void update(const Update& u, const Coefficients<Acc>& c, int64_t row,
                                         int column, uint32_t seed, Gradient gradient) const {
    Pack<T, N> values[kMaxArrays]{};
#pragma unroll
    for (int k = 0; k < array_count(kRule); ++k) values[k] = of[k];
#pragma unroll
    for (int e = 0; e < N; ++e) {
      update_element<kRule>(c, seed + static_cast<uint32_t>(column + e), gradient(e),
                            values[0].at[e], values[1].at[e], values[2].at[e], values[3].at[e]);
    }
#pragma unroll
    for (int k = 0; k < array_count(kRule); ++k) {
      store_pack(row_of<T>(u.arrays[k], row, u.width) + column, values[k]);
    }
  }
};

// With the pack of a gradient, or of a product, at the same place.
template <Rule kRule, class T, class G, int N>
struct PacksAnd {
  Packs<kRule, T, N> packs;
  Pack<G, N> gradient;
};

// A thread's share of a row, whose loads are all in flight together. `gradient` is null for zeros.
template <Rule kRule, class T, int N, class G>
__device__ __forceinline__ auto hold_row(const Update& u, int64_t row, const G* gradient) {
  return hold<Warp, N == 8 ? 2 : 4>(u.width / N, [&u, row, gradient](int k) {
    return PacksAnd<kRule, T, G, N>{Packs<kRule, T, N>::load(u, row, k * N),
                                    gradient ? load_pack<G, N>(gradient + k * N) : Pack<G, N>{}};
  });
}

template <Rule kRule, class T, int N, class Acc>
__device__ __forceinline__ void update_row(const Update& u, const Coefficients<Acc>& c, int64_t row,
                                           const Acc* gradient) {
  const uint32_t seed = u.seed(row);
  hold_row<kRule, T, N>(u, row, gradient).visit([&](int k, const PacksAnd<kRule, T, Acc, N>& each) {
    each.packs.update(u, c, row, k * N, seed, [&](int e) { return each.gradient.at[e]; });
  });
}

// From a row of the 16-bit product. Its gradient also takes the unit centre of the forward pass,
// which is made again from the centre at hand, to save reading it. Only a centre that has changed
// since then, as its checksum shows, has it read.
template <Rule kRule, class T, class Compute, int N>
__device__ __forceinline__ void project_and_update_row(const Update& u,
                                                       const Coefficients<float>& c, int64_t row,
                                                       int64_t slot) {
  using Held = PacksAnd<kRule, T, Compute, N>;
  const auto held =
      hold_row<kRule, T, N>(u, row, row_of<Compute>(u.factored.products, slot, u.width));
  const RowFactors factors(u.factored, slot);
  const uint64_t expected = u.factored.checksums[slot];

  uint64_t checksum = 0;
  held.visit([&](int k, const Held& each) {
#pragma unroll
    for (int e = 0; e < N; ++e) checksum += checksum_term(each.packs.of[0].at[e], k * N + e);
  });
  const bool has_changed = Warp::reduce(checksum, Sum{}) != expected;

  const uint32_t seed = u.seed(row);
  held.visit([&](int k, const Held& each) {
    Pack<Compute, N> normalized;
    if (has_changed) {
      normalized =
          load_pack<Compute, N>(row_of<Compute>(u.factored.centres, slot, u.width) + k * N);
    } else {
#pragma unroll
      for (int e = 0; e < N; ++e) {
        normalized.at[e] = convert<Compute>(widened(each.packs.of[0].at[e]) * factors.inverse_norm);
      }
    }
    each.packs.update(u, c, row, k * N, seed, [&](int e) {
      return factors.value(k * N + e, each.gradient.at[e], normalized.at[e]);
    });
  });
}

template <Rule kRule, class T, class Compute, int N>
__global__ void __launch_bounds__(kBlock) update_kernel(const __grid_constant__ Update u) {
  using Acc = AccType<T>;
  if (u.is_skipped()) return;
  const auto c = *static_cast<const Coefficients<Acc>*>(u.coefficients);
  for (int64_t i = warp_number(); i < u.size().items; i += warp_count()) {
    int64_t row = i, slot = i;
    if (u.index && u.every_row) {
      slot = u.slot_of(row, Warp::lower_bound(u.index, u.sampled, u.class_of(row)));
    } else if (u.index) {
      row = u.row_in(i);
      if (row >= u.rows) return;  // The rest is padding.
    }

    const Acc* gradient = nullptr;
    if constexpr (sizeof(Compute) > 2) {
      if (slot >= 0) gradient = row_of<Acc>(u.gradient, slot, u.width);
    } else if (slot >= 0) {
      const int64_t place = u.factored.label_positions[slot];
      if (place < 0) {
        project_and_update_row<kRule, T, Compute, N>(u, c, row, slot);
        continue;
      }
      gradient = u.factored.label_rows + place * u.width;
    }
    update_row<kRule, T, N>(u, c, row, gradient);
  }
}

}  // namespace

#ifndef __CUDACC_RTC__
void launch(const Update& u, Stream stream) {
  visit_update(u, [&](auto rule, auto stored, auto compute) {
    using T = decltype(stored);
    using Compute = decltype(compute);
    constexpr Rule kRule = decltype(rule)::value;
    constexpr int N = 16 / sizeof(T);
    bool is_packed = has_packs<AccType<T>, N>(u.gradient, u.width) &&
                     has_packs<float, N>(u.factored.label_rows, u.width) &&
                     has_packs<Compute, N>(u.factored.products, u.width) &&
                     has_packs<Compute, N>(u.factored.centres, u.width);
    for (const char* array : u.arrays) is_packed = is_packed && has_packs<T, N>(array, u.width);
    launch_kernel(is_packed ? PYSHARD_KERNEL(update_kernel<kRule, T, Compute, N>)
                            : PYSHARD_KERNEL(update_kernel<kRule, T, Compute, 1>),
                  ceil_div(u.size().items, kBlock / kWarp), kBlock, stream, u);
  });
}
#endif

}  // namespace pyshard::cuda
