// The first centres, and each step's sample. For the sample, a block takes a chunk of classes.
#include "cuda/thread_groups.cuh"

namespace pyshard::cuda {
namespace {

constexpr int kBlock = 256;

template <class T>
__global__ void __launch_bounds__(kBlock) init_kernel(const __grid_constant__ InitCentres p) {
  for (int64_t i = thread_number(); i < p.count; i += thread_count()) p.draw<T>(i);
}

__global__ void __launch_bounds__(kBlock) mark_kernel(const __grid_constant__ MarkClasses p) {
  constexpr int kWords = kChunk / 32;
  static_assert(kWords == kBlock);
  __shared__ unsigned is_label[kWords];  // A bit for each class.
  __shared__ uint64_t key;
  if (threadIdx.x == 0) key = p.make_key();
  for (int64_t chunk = blockIdx.x; chunk < p.size().items; chunk += gridDim.x) {
    const int64_t begin = chunk * kChunk, end = min_of(begin + kChunk, p.num_classes);
    is_label[threadIdx.x] = 0;
    __syncthreads();
    for (int64_t i = threadIdx.x; i < p.num_labels; i += kBlock) {
      const int64_t label = p.labels[i];
      if (!p.is_among(label, begin, end)) continue;
      const int place = label - p.first_class - begin;
      atomicOr(&is_label[place / 32], 1u << place % 32);
    }
    __syncthreads();

    int count = 0;
    for (int place = threadIdx.x; place < end - begin; place += kBlock) {
      const bool is_marked =
          (is_label[place / 32] >> place % 32 & 1) || p.is_drawn(key, begin + place);
      p.marks[begin + place] = is_marked;
      count += is_marked;
    }
    count = ThreadBlock::reduce(count, Sum{});
    if (threadIdx.x == 0) p.counts[chunk] = count;
  }
}

// Each warp takes a stretch of the chunk. It counts its marks, learns how many come before them,
// and then lists them 32 classes at a time.
__global__ void __launch_bounds__(kBlock) list_kernel(const __grid_constant__ ListClasses p) {
  constexpr int kWarps = kBlock / kWarp, kStretch = kChunk / kWarps;
  __shared__ int marked_by_warp[kWarps];
  const int warp = threadIdx.x / kWarp, lane = lane_number();
  for (int64_t chunk = blockIdx.x; chunk < p.size().items; chunk += gridDim.x) {
    int64_t earlier = 0;
    for (int64_t i = threadIdx.x; i < chunk; i += kBlock) earlier += p.counts[i];
    int64_t slot = ThreadBlock::reduce(earlier, Sum{});
    if (chunk == p.size().items - 1) {
      const int64_t sampled = slot + p.counts[chunk];
      if (threadIdx.x == 0 && p.sampled) *p.sampled = sampled;
      for (int64_t i = sampled + threadIdx.x; i < p.capacity; i += kBlock)
        p.index[i] = p.num_classes;
    }

    const int64_t begin = chunk * kChunk + warp * kStretch;
    const int64_t end = min_of(begin + kStretch, p.num_classes);
    int count = 0;
    for (int64_t i = begin + lane; i < end; i += kWarp) count += p.marks[i];
    count = Warp::reduce(count, Sum{});
    if (lane == 0) marked_by_warp[warp] = count;
    __syncthreads();
    for (int other = 0; other < warp; ++other) slot += marked_by_warp[other];

    for (int64_t first = begin; first < end; first += kWarp) {
      const bool is_marked = first + lane < end && p.marks[first + lane];
      const unsigned marked = __ballot_sync(kAllLanes, is_marked);
      const int64_t own_slot = slot + __popc(marked & ((1u << lane) - 1));
      if (is_marked && own_slot < p.capacity) p.index[own_slot] = first + lane;
      slot += __popc(marked);
    }
  }
}

}  // namespace

#ifndef __CUDACC_RTC__
void launch(const InitCentres& p, Stream stream) {
  visit_float(p.scalar, [&](auto element) {
    launch_kernel(PYSHARD_KERNEL(init_kernel<decltype(element)>), ceil_div(p.count, 4 * kBlock),
                  kBlock, stream, p);
  });
}

void launch(const MarkClasses& p, Stream stream) {
  launch_kernel(PYSHARD_KERNEL(mark_kernel), p.size().items, kBlock, stream, p);
}

void launch(const ListClasses& p, Stream stream) {
  launch_kernel(PYSHARD_KERNEL(list_kernel), p.size().items, kBlock, stream, p);
}
#endif

}  // namespace pyshard::cuda
