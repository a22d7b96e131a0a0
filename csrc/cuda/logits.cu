// The ops over a tile's cosines. A block takes a sample's row, and keeps it in registers between
// finding the maximum and using it, so each logit is read once, and written at most once.
#include "cuda/pack.h"
#include "cuda/thread_groups.cuh"

namespace pyshard::cuda {
namespace {

// Together these hold 64 KiB: a whole row of the widest 16-bit tile.
constexpr int kMaxThreads = 512, kHeld = 8;

// The hardware's approximation is far finer than the 16 bits that its result is rounded to.
template <class Compute, class Acc>
__device__ __forceinline__ Acc exponential_for(Acc x) {
  if constexpr (sizeof(Compute) == 2) {
    return __expf(x);
  } else {
    return exponential(x);
  }
}

// Turns all but the highest of each class's cosines to -infinity. This comes before the row is
// loaded into registers, which then finds it in the cache.
template <class Compute>
__device__ __forceinline__ void keep_nearest_sub_centres(Compute* row, int count, int sub_centres) {
  if (sub_centres == 1) return;
  for (int first = threadIdx.x * sub_centres; first < count; first += blockDim.x * sub_centres) {
    Compute* cosines = row + first;
    int nearest = 0;
    for (int k = 1; k < sub_centres; ++k) {
      if (is_nearer_sub_centre(widened(cosines[k]), widened(cosines[nearest]))) nearest = k;
    }
    for (int k = 0; k < sub_centres; ++k) {
      if (k != nearest) cosines[k] = convert<Compute>(-INFINITY);
    }
  }
  __syncthreads();
}

// The columns of a row that hold no negative: those of the sample's own class, and the padding.
struct Mask {
  int own_start, own_stop, count;

  // Returns the pack that starts at column `first`, with -infinity in those columns.
  template <class Compute, int N>
  __device__ __forceinline__ Pack<Compute, N> apply(Pack<Compute, N> pack, int first) const {
    if (first + N <= count && (own_stop <= first || own_start >= first + N)) return pack;
#pragma unroll
    for (int e = 0; e < N; ++e) {
      const bool is_own = own_start <= first + e && first + e < own_stop;
      if (is_own || first + e >= count) pack.at[e] = convert<Compute>(-INFINITY);
    }
    return pack;
  }
};

// Few tiles have a nearer class than those before them, so its column is seldom looked for.
template <class Compute, int N, class Row>
__device__ __forceinline__ void find_nearest(const Exponentiate& p, int64_t sample, const Row& row,
                                             int count) {
  using Acc = AccType<Compute>;
  Acc best = -INFINITY;
  row.visit([&](int k, const Pack<Compute, N>& pack) {
#pragma unroll
    for (int e = 0; e < N; ++e) {
      if (k * N + e < count) best = max_of(widened(pack.at[e]), best);
    }
  });
  best = ThreadBlock::reduce(best, Max{});
  if (!p.is_nearer(sample, best)) return;

  int column = count - 1;
  row.visit([&](int k, const Pack<Compute, N>& pack) {
#pragma unroll
    for (int e = 0; e < N; ++e) {
      if (widened(pack.at[e]) == best) column = min_of(k * N + e, column);
    }
  });
  // Past this barrier, every thread has compared with the earlier best.
  column = -ThreadBlock::reduce(-column, Max{});
  if (threadIdx.x == 0) p.record_nearest(sample, best, column);
}

template <class Compute, bool kReweights, bool kPredicts>
__global__ void __launch_bounds__(kMaxThreads)
    exponentiate_kernel(const __grid_constant__ Exponentiate p) {
  using Acc = AccType<Compute>;
  constexpr int N = 16 / sizeof(Compute);
  const Acc scale = p.scale;
  const int count = p.columns();

  for (int64_t sample = blockIdx.x; sample < p.samples; sample += gridDim.x) {
    Compute* logits = row_of<Compute>(p.logits, sample, p.padded);
    keep_nearest_sub_centres(logits, count, p.sub_centres);
    const int own = p.positive_column(sample);
    const Mask mask{own, own + int(p.sub_centres), count};
    const auto negatives = p.reweighting_of<Acc, kReweights>(sample);
    const auto row = hold<ThreadBlock, kHeld>(
        p.padded / N, [=](int k) { return load_pack<Compute, N>(logits + k * N); });
    if constexpr (kPredicts) find_nearest<Compute, N>(p, sample, row, count);

    Acc maximum = -1;
    row.visit([&](int k, const Pack<Compute, N>& loaded) {
      const Pack<Compute, N> cosines = mask.apply(loaded, k * N);
#pragma unroll
      for (int e = 0; e < N; ++e) {
        maximum = max_of(negatives.value(widened(cosines.at[e])), maximum);
      }
    });
    const Acc row_max = scale * ThreadBlock::reduce(maximum, Max{}) + negatives.headroom;

    Acc sum = 0;
    row.visit([&](int k, const Pack<Compute, N>& loaded) {
      Pack<Compute, N> pack = mask.apply(loaded, k * N);
#pragma unroll
      for (int e = 0; e < N; ++e) {
        const Acc cosine = widened(pack.at[e]);
        const Acc value = exponential_for<Compute>(scale * negatives.value(cosine) - row_max);
        sum += value;
        pack.at[e] = convert<Compute>(value * negatives.derivative(cosine));
      }
      store_pack(logits + k * N, pack);
    });
    sum = ThreadBlock::reduce(sum, Sum{});
    if (threadIdx.x == 0) p.record(sample, row_max, sum);
  }
}

template <class Acc>
struct Candidate {
  Acc cosine;
  int column;
};

// The highest of a thread's share of a row, among those that rank after `last`.
template <class Compute, class Acc>
__device__ __forceinline__ Candidate<Acc> next_candidate(const UpdateTopK& p, int64_t sample,
                                                         Candidate<Acc> last) {
  constexpr int N = 16 / sizeof(Compute);
  const int count = p.count;
  const Compute* logits = row_of<Compute>(p.logits, sample, p.padded);
  const auto row = hold<ThreadBlock, kHeld>(
      p.padded / N, [=](int k) { return load_pack<Compute, N>(logits + k * N); });
  Candidate<Acc> best{-INFINITY, count};
  row.visit([&](int k, const Pack<Compute, N>& pack) {
#pragma unroll
    for (int e = 0; e < N; ++e) {
      const Acc cosine = widened(pack.at[e]);
      const int column = k * N + e;
      const bool is_after = cosine < last.cosine || (cosine == last.cosine && column > last.column);
      if (column < count && is_after && cosine > best.cosine) best = {cosine, column};
    }
  });
  return best;
}

// Takes the row's cosines from the highest down, until one is not worth keeping. After the first
// tiles, that is nearly always the first.
template <class Compute>
__global__ void __launch_bounds__(kMaxThreads, 2)
    update_topk_kernel(const __grid_constant__ UpdateTopK p) {
  using Acc = AccType<Compute>;
  for (int64_t sample = blockIdx.x; sample < p.samples; sample += gridDim.x) {
    keep_nearest_sub_centres(row_of<Compute>(p.logits, sample, p.padded), p.count, p.sub_centres);
    Candidate<Acc> own{INFINITY, -1};
    for (bool is_taken = true;;) {
      if (is_taken) own = next_candidate<Compute>(p, sample, own);
      const Acc maximum = ThreadBlock::reduce(own.cosine, Max{});
      if (!(maximum > p.threshold<Acc>(sample))) break;
      // Past this barrier, every thread has read the threshold.
      const int column =
          -ThreadBlock::reduce(own.cosine == maximum ? -own.column : -int(p.count), Max{});
      is_taken = own.column == column;
      if (is_taken) p.keep(sample, maximum, column);
    }
  }
}

}  // namespace

#ifndef __CUDACC_RTC__
template <class Compute>
static int threads_for_row(int64_t padded) {
  const int64_t warps = ceil_div(padded * sizeof(Compute), 16 * kHeld * kWarp);
  return min_of<int64_t>(warps * kWarp, kMaxThreads);
}

template <class Compute, bool kPredicts>
static void launch_rows(const Exponentiate& p, Stream stream) {
  const int threads = threads_for_row<Compute>(p.padded);
  launch_kernel(p.reweights() ? PYSHARD_KERNEL(exponentiate_kernel<Compute, true, kPredicts>)
                              : PYSHARD_KERNEL(exponentiate_kernel<Compute, false, kPredicts>),
                p.samples, threads, stream, p);
}

void launch(const Exponentiate& p, Stream stream) {
  visit_float(p.precision.compute, [&](auto compute) {
    if (p.statistics.has_nearest()) return launch_rows<decltype(compute), true>(p, stream);
    launch_rows<decltype(compute), false>(p, stream);
  });
}

void launch(const UpdateTopK& p, Stream stream) {
  visit_float(p.precision.compute, [&](auto compute) {
    using Compute = decltype(compute);
    launch_kernel(PYSHARD_KERNEL(update_topk_kernel<Compute>), p.samples,
                  threads_for_row<Compute>(p.padded), stream, p);
  });
}
#endif

}  // namespace pyshard::cuda
