// The passes over a tile's cosines. A block takes a sample's row, and keeps it in registers between
// finding the maximum and using it, so each logit is read once, and written at most once.
#include "cuda/pack.h"
#include "cuda/teams.cuh"

namespace pyshard::cuda {
namespace {

// Together these hold 64 KiB: a whole row of the widest 16-bit tile.
constexpr int kMaxThreads = 512, kHeld = 8;

// The hardware's approximation is far finer than the 16 bits that its result is rounded to.
template <class Narrow, class Real>
__device__ __forceinline__ Real exponential_for(Real x) {
  if constexpr (sizeof(Narrow) == 2) {
    return __expf(x);
  } else {
    return exponential(x);
  }
}

// A pack of cosines, with -infinity for the sample's own class and for the padding.
template <class Narrow, int N>
__device__ __forceinline__ Pack<Narrow, N> masked(Pack<Narrow, N> pack, int first, int own,
                                                  int count) {
  if (first + N <= count && (own < first || own >= first + N)) return pack;
#pragma unroll
  for (int e = 0; e < N; ++e) {
    if (first + e == own || first + e >= count) pack.at[e] = convert<Narrow>(-INFINITY);
  }
  return pack;
}

// Few tiles have a nearer class than those before them, so its column is seldom looked for.
template <class Narrow, int N, class Row>
__device__ __forceinline__ void find_nearest(const Exponentiate& p, int64_t sample, const Row& row,
                                             int count) {
  using Real = RealFor<Narrow>;
  Real best = -INFINITY;
  row.visit([&](int k, const Pack<Narrow, N>& pack) {
#pragma unroll
    for (int e = 0; e < N; ++e) {
      if (k * N + e < count) best = max_of(widened(pack.at[e]), best);
    }
  });
  best = ThreadBlock::reduce(best, Max{});
  if (!p.is_nearer(sample, best)) return;

  int column = count - 1;
  row.visit([&](int k, const Pack<Narrow, N>& pack) {
#pragma unroll
    for (int e = 0; e < N; ++e) {
      if (widened(pack.at[e]) == best) column = min_of(k * N + e, column);
    }
  });
  // Past this barrier, every thread has compared with the earlier best.
  column = -ThreadBlock::reduce(-column, Max{});
  if (threadIdx.x == 0) p.record_nearest(sample, best, column);
}

template <class Narrow, bool kFilters, bool kPredicts>
__global__ void __launch_bounds__(kMaxThreads)
    exponentiate_kernel(const __grid_constant__ Exponentiate p) {
  using Real = RealFor<Narrow>;
  constexpr int N = 16 / sizeof(Narrow);
  const Real scale = p.scale, threshold = p.filter_threshold;
  const auto is_filtered = [=](Real cosine) { return kFilters && cosine > threshold; };
  const int count = p.columns();

  for (int64_t sample = blockIdx.x; sample < p.samples; sample += gridDim.x) {
    Narrow* logits = row_of<Narrow>(p.logits, sample, p.padded);
    const int64_t column = p.own_column(sample);
    const int own = column >= 0 && column < count ? column : -1;
    const auto row = hold<ThreadBlock, kHeld>(
        p.padded / N, [=](int k) { return load_pack<Narrow, N>(logits + k * N); });
    if constexpr (kPredicts) find_nearest<Narrow, N>(p, sample, row, count);

    Real highest = -1;
    row.visit([&](int k, const Pack<Narrow, N>& loaded) {
      const Pack<Narrow, N> cosines = masked(loaded, k * N, own, count);
#pragma unroll
      for (int e = 0; e < N; ++e) {
        const Real cosine = widened(cosines.at[e]);
        highest = max_of(is_filtered(cosine) ? 0 : cosine, highest);
      }
    });
    const Real peak = scale * ThreadBlock::reduce(highest, Max{});

    Real sum = 0;
    row.visit([&](int k, const Pack<Narrow, N>& loaded) {
      Pack<Narrow, N> pack = masked(loaded, k * N, own, count);
#pragma unroll
      for (int e = 0; e < N; ++e) {
        const Real cosine = widened(pack.at[e]);
        const Real value =
            exponential_for<Narrow>(scale * (is_filtered(cosine) ? 0 : cosine) - peak);
        sum += value;
        pack.at[e] = convert<Narrow>(is_filtered(cosine) ? 0 : value);
      }
      store_pack(logits + k * N, pack);
    });
    sum = ThreadBlock::reduce(sum, Sum{});
    if (threadIdx.x == 0) p.record(sample, peak, sum);
  }
}

template <class Real>
struct Candidate {
  Real cosine;
  int column;
};

// The highest of a thread's share of a row, among those that rank after `last`.
template <class Narrow, class Real>
__device__ __forceinline__ Candidate<Real> next_candidate(const KeepNearest& p, int64_t sample,
                                                          Candidate<Real> last) {
  constexpr int N = 16 / sizeof(Narrow);
  const int count = p.count;
  const Narrow* logits = row_of<Narrow>(p.logits, sample, p.padded);
  const auto row = hold<ThreadBlock, kHeld>(
      p.padded / N, [=](int k) { return load_pack<Narrow, N>(logits + k * N); });
  Candidate<Real> best{-INFINITY, count};
  row.visit([&](int k, const Pack<Narrow, N>& pack) {
#pragma unroll
    for (int e = 0; e < N; ++e) {
      const Real cosine = widened(pack.at[e]);
      const int column = k * N + e;
      const bool is_after = cosine < last.cosine || (cosine == last.cosine && column > last.column);
      if (column < count && is_after && cosine > best.cosine) best = {cosine, column};
    }
  });
  return best;
}

// Takes the row's cosines from the highest down, until one is not worth keeping. After the first
// tiles, that is nearly always the first.
template <class Narrow>
__global__ void __launch_bounds__(kMaxThreads, 2)
    keep_nearest_kernel(const __grid_constant__ KeepNearest p) {
  using Real = RealFor<Narrow>;
  for (int64_t sample = blockIdx.x; sample < p.samples; sample += gridDim.x) {
    Candidate<Real> own{INFINITY, -1};
    for (bool is_taken = true;;) {
      if (is_taken) own = next_candidate<Narrow>(p, sample, own);
      const Real highest = ThreadBlock::reduce(own.cosine, Max{});
      if (!(highest > p.threshold<Real>(sample))) break;
      // Past this barrier, every thread has read the threshold.
      const int column =
          -ThreadBlock::reduce(own.cosine == highest ? -own.column : -int(p.count), Max{});
      is_taken = own.column == column;
      if (is_taken) p.keep(sample, highest, column);
    }
  }
}

}  // namespace

#ifndef __CUDACC_RTC__
template <class Narrow>
static int threads_for_row(int64_t padded) {
  const int64_t warps = ceil_div(padded * sizeof(Narrow), 16 * kHeld * kWarp);
  return min_of<int64_t>(warps * kWarp, kMaxThreads);
}

template <class Narrow, bool kPredicts>
static void launch_rows(const Exponentiate& p, Stream stream) {
  const int threads = threads_for_row<Narrow>(p.padded);
  launch_kernel(p.filter_threshold != 0
                    ? PYSHARD_KERNEL(exponentiate_kernel<Narrow, true, kPredicts>)
                    : PYSHARD_KERNEL(exponentiate_kernel<Narrow, false, kPredicts>),
                p.samples, threads, stream, p);
}

void launch(const Exponentiate& p, Stream stream) {
  visit_float(p.precision.narrow, [&](auto narrow) {
    if (p.statistics.has_nearest()) return launch_rows<decltype(narrow), true>(p, stream);
    launch_rows<decltype(narrow), false>(p, stream);
  });
}

void launch(const KeepNearest& p, Stream stream) {
  visit_float(p.precision.narrow, [&](auto narrow) {
    using Narrow = decltype(narrow);
    launch_kernel(PYSHARD_KERNEL(keep_nearest_kernel<Narrow>), p.samples,
                  threads_for_row<Narrow>(p.padded), stream, p);
  });
}
#endif

}  // namespace pyshard::cuda
