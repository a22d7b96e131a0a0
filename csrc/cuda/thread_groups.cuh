// Groups of threads that work on one row together. All threads of a group must make the same calls.
#pragma once

#include "cuda/runtime.cuh"

namespace pyshard::cuda {

constexpr unsigned kAllLanes = 0xffffffffu;

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return max_of(a, b);
  }
};

struct Warp {
  __device__ static int rank() { return lane_number(); }
  __device__ static int size() { return kWarp; }

  // Every thread gets the result.
  template <class T, class Combine>
  __device__ static T reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  }

  // Like the one-thread `lower_bound`, in a fifth as many dependent loads.
  __device__ static int64_t lower_bound(const int64_t* values, int64_t count, int64_t value) {
    int64_t low = 0, high = count;
    while (low < high) {
      const int64_t stride = ceil_div(high - low, kWarp);
      const int64_t probe = low + (lane_number() + 1) * stride - 1;
      low += stride * __popc(__ballot_sync(kAllLanes, probe < high && values[probe] < value));
      high = min_of(low + stride - 1, high);
    }
    return low;
  }
};

// A thread block, which must consist of whole warps.
struct ThreadBlock {
  __device__ static int rank() { return threadIdx.x; }
  __device__ static int size() { return blockDim.x; }

  template <class T, class Combine>
  __device__ static T reduce(T value, Combine combine) {
    __shared__ T of_warps[kWarp];
    value = Warp::reduce(value, combine);
    if (lane_number() == 0) of_warps[rank() / kWarp] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < size() / kWarp; ++warp) value = combine(value, of_warps[warp]);
    __syncthreads();  // Before the next call writes.
    return value;
  }
};

// A thread's share of a row's `count` packs, to be visited more than once. The first kHeld stay in
// registers, and are all requested before any is used. Any others are read again each time.
template <class Threads, int kHeld, class Load>
class HeldPacks {
 public:
  __device__ __forceinline__ HeldPacks(int count, Load load) : count_(count), load_(load) {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (place(k) < count) held_[k] = load(place(k));
    }
  }

  // Calls `f(place, pack)`.
  template <class F>
  __device__ __forceinline__ void visit(F f) const {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (place(k) < count_) f(place(k), held_[k]);
    }
#pragma unroll 1
    for (int k = kHeld; place(k) < count_; ++k) f(place(k), load_(place(k)));
  }

 private:
  __device__ static int place(int k) { return Threads::rank() + k * Threads::size(); }

  const int count_;
  const Load load_;
  std::invoke_result_t<Load, int> held_[kHeld] = {};
};

template <class Threads, int kHeld, class Load>
__device__ __forceinline__ HeldPacks<Threads, kHeld, Load> hold(int count, Load load) {
  return {count, load};
}

}  // namespace pyshard::cuda
