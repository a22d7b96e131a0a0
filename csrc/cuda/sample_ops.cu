// Kernels for the small ops: a warp for each sample, or one block for the whole batch.
#include "core/hard_negatives.h"
#include "core/loss.h"
#include "core/sample_ops.h"
#include "core/update.h"
#include "cuda/thread_groups.cuh"

namespace pyshard::cuda {
namespace {

constexpr int kBlock = 256, kMaxSingleGroup = 512;

template <class Threads>
struct ThreadGroup {
  template <class F>
  __device__ void for_each(int64_t count, F f) const {
#pragma unroll 4
    for (int64_t i = Threads::rank(); i < count; i += Threads::size()) f(i);
  }

  template <class F>
  __device__ auto sum(int64_t count, F f) const {
    decltype(f(0)) total = 0;
    for_each(count, [&](int64_t i) { total += f(i); });
    return Threads::reduce(total, Sum{});
  }

  template <class F>
  __device__ auto max(int64_t count, F f) const {
    decltype(f(0)) maximum = -INFINITY;
    for_each(count, [&](int64_t i) { maximum = max_of(f(i), maximum); });
    return Threads::reduce(maximum, Max{});
  }

  template <class F>
  __device__ int64_t find(int64_t start, int64_t count, F f) const {
    static_assert(std::is_same_v<Threads, Warp>);
    for (; start < count; start += kWarp) {
      const int64_t i = start + lane_number();
      const unsigned found = __ballot_sync(kAllLanes, i < count && f(i));
      if (found) return start + __ffs(found) - 1;
    }
    return count;
  }

  __device__ bool is_leader() const { return Threads::rank() == 0; }
};

template <class P, class Stored, class Compute>
__global__ void __launch_bounds__(kBlock) sample_kernel(const __grid_constant__ P op) {
  for (int64_t i = warp_number(); i < op.samples; i += warp_count()) {
    run_sample<Stored, Compute>(op, i, ThreadGroup<Warp>{});
  }
}

template <class P, class Acc>
__global__ void __launch_bounds__(kMaxSingleGroup)
    single_group_kernel(const __grid_constant__ P op) {
  run_single_group<Acc>(op, ThreadGroup<ThreadBlock>{});
}

}  // namespace

#ifndef __CUDACC_RTC__
template <class P>
static void launch_samples(const P& op, Stream stream) {
  visit_precision(op.precision, [&](auto stored, auto compute) {
    launch_kernel(PYSHARD_KERNEL(sample_kernel<P, decltype(stored), decltype(compute)>),
                  ceil_div(op.samples, kBlock / kWarp), kBlock, stream, op);
  });
}

template <class P>
static void launch_single_group(const P& op, int64_t items, Stream stream) {
  const int threads = min_of<int64_t>((items / kWarp + 1) * kWarp, kMaxSingleGroup);
  if (op.accumulate_dtype == Scalar::kFloat64) {
    launch_kernel(PYSHARD_KERNEL(single_group_kernel<P, double>), 1, threads, stream, op);
  } else {
    launch_kernel(PYSHARD_KERNEL(single_group_kernel<P, float>), 1, threads, stream, op);
  }
}

void launch(const PrepareBatch& op, Stream stream) { launch_samples(op, stream); }
void launch(const CombineRanks& op, Stream stream) { launch_samples(op, stream); }
void launch(const TileBackward& op, Stream stream) { launch_samples(op, stream); }
void launch(const AddPositiveGradient& op, Stream stream) { launch_samples(op, stream); }
void launch(const EmbeddingsBackward& op, Stream stream) { launch_samples(op, stream); }
void launch(const ExpandGradient& op, Stream stream) { launch_samples(op, stream); }

void launch(const PrepareReweighting& op, Stream stream) {
  launch_single_group(op, op.samples, stream);
}
void launch(const CrossEntropy& op, Stream stream) { launch_single_group(op, op.samples, stream); }
void launch(const FlagNonFinite& op, Stream stream) { launch_single_group(op, op.count, stream); }
void launch(const PrepareUpdate& op, Stream stream) { launch_single_group(op, 1, stream); }
#endif

}  // namespace pyshard::cuda
