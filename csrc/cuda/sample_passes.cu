// The small passes: with a warp for each sample, or with one block for the whole of a pass.
#include "core/loss.h"
#include "core/sample_passes.h"
#include "core/update.h"
#include "cuda/teams.cuh"

namespace pyshard::cuda {
namespace {

constexpr int kBlock = 256, kMaxWholeBlock = 512;

template <class Threads>
struct Team {
  template <class F>
  __device__ void each(int64_t count, F f) const {
#pragma unroll 4
    for (int64_t i = Threads::rank(); i < count; i += Threads::size()) f(i);
  }

  template <class F>
  __device__ auto sum(int64_t count, F f) const {
    decltype(f(0)) total = 0;
    each(count, [&](int64_t i) { total += f(i); });
    return Threads::reduce(total, Sum{});
  }

  template <class F>
  __device__ auto max(int64_t count, F f) const {
    decltype(f(0)) highest = -INFINITY;
    each(count, [&](int64_t i) { highest = max_of(f(i), highest); });
    return Threads::reduce(highest, Max{});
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

template <class P, class Stored, class Narrow>
__global__ void __launch_bounds__(kBlock) sample_kernel(const __grid_constant__ P pass) {
  for (int64_t i = warp_number(); i < pass.samples; i += warp_count()) {
    run_sample<Stored, Narrow>(pass, i, Team<Warp>{});
  }
}

template <class P, class Real>
__global__ void __launch_bounds__(kMaxWholeBlock) whole_kernel(const __grid_constant__ P pass) {
  run_whole<Real>(pass, Team<ThreadBlock>{});
}

}  // namespace

#ifndef __CUDACC_RTC__
template <class P>
static void launch_samples(const P& pass, Stream stream) {
  visit_precision(pass.precision, [&](auto stored, auto narrow) {
    launch_kernel(PYSHARD_KERNEL(sample_kernel<P, decltype(stored), decltype(narrow)>),
                  ceil_div(pass.samples, kBlock / kWarp), kBlock, stream, pass);
  });
}

template <class P>
static void launch_whole(const P& pass, int64_t items, Stream stream) {
  const int threads = min_of<int64_t>((items / kWarp + 1) * kWarp, kMaxWholeBlock);
  if (pass.real == Scalar::kFloat64) {
    launch_kernel(PYSHARD_KERNEL(whole_kernel<P, double>), 1, threads, stream, pass);
  } else {
    launch_kernel(PYSHARD_KERNEL(whole_kernel<P, float>), 1, threads, stream, pass);
  }
}

void launch(const PrepareSamples& pass, Stream stream) { launch_samples(pass, stream); }
void launch(const CombineRanks& pass, Stream stream) { launch_samples(pass, stream); }
void launch(const NextTile& pass, Stream stream) { launch_samples(pass, stream); }
void launch(const AddOwnGradient& pass, Stream stream) { launch_samples(pass, stream); }
void launch(const ProjectEmbeddings& pass, Stream stream) { launch_samples(pass, stream); }
void launch(const ExpandGradient& pass, Stream stream) { launch_samples(pass, stream); }

void launch(const CrossEntropy& pass, Stream stream) { launch_whole(pass, pass.samples, stream); }
void launch(const FlagNonFinite& pass, Stream stream) { launch_whole(pass, pass.count, stream); }
void launch(const PrepareUpdate& pass, Stream stream) { launch_whole(pass, 1, stream); }
#endif

}  // namespace pyshard::cuda
