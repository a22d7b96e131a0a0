// Launching a kernel, and each thread's place in its grid.
//
// nvcc compiles a .cu file whole. Without nvcc, the host compiler takes the file's launch code, and
// NVRTC takes each kernel when it is first launched. So a file keeps its launch code under
// `#ifndef __CUDACC_RTC__`, and launches with
//
//   launch_kernel(PYSHARD_KERNEL(some_kernel<T, N>), blocks, threads, stream, argument);
//
// The grid may get fewer blocks than were asked for, so every kernel loops over its items.
#pragma once

#if defined(__CUDACC_RTC__)
#include "core/op.h"
#elif defined(PYSHARD_NVRTC)
#include "cuda/nvrtc/launch.h"
#else
#include "cuda/launch.cuh"
#endif

namespace pyshard::cuda {

constexpr int kWarp = 32;

__device__ inline int64_t thread_number() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t thread_count() { return int64_t{gridDim.x} * blockDim.x; }
__device__ inline int64_t warp_number() { return thread_number() / kWarp; }
__device__ inline int64_t warp_count() { return thread_count() / kWarp; }
__device__ inline int lane_number() { return threadIdx.x % kWarp; }

#ifndef __CUDACC_RTC__
// One for each kind of `Op`.
void launch(const InitCentres& op, Stream stream);
void launch(const MarkClasses& op, Stream stream);
void launch(const ListClasses& op, Stream stream);
void launch(const PrepareBatch& op, Stream stream);
void launch(const PrepareReweighting& op, Stream stream);
void launch(const GatherCentres& op, Stream stream);
void launch(const Exponentiate& op, Stream stream);
void launch(const CombineRanks& op, Stream stream);
void launch(const CrossEntropy& op, Stream stream);
void launch(const TileBackward& op, Stream stream);
void launch(const CentresBackward& op, Stream stream);
void launch(const AddPositiveGradient& op, Stream stream);
void launch(const EmbeddingsBackward& op, Stream stream);
void launch(const ExpandGradient& op, Stream stream);
void launch(const UpdateTopK& op, Stream stream);
void launch(const FlagNonFinite& op, Stream stream);
void launch(const PrepareUpdate& op, Stream stream);
void launch(const Update& op, Stream stream);
#endif

}  // namespace pyshard::cuda
