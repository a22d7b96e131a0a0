#pragma once

#include <cstdint>
#include <functional>

namespace pyshard::cpu {

// The CPUs in the calling thread's affinity mask, capped by OMP_NUM_THREADS. It reads the
// environment, so call it while holding the GIL.
int thread_limit();

// How many threads are worth starting for a pass over `bytes` of memory.
int threads_for(int64_t bytes, int limit);

// Covers [0, count) with calls of `work(begin, end)`, and rethrows the first exception.
//
// Threads live for one call. That costs tens of microseconds, which `threads_for` makes
// negligible, and leaves no pool for fork() to break or for idle threads to spin in.
void parallel_for(int64_t count, int threads, const std::function<void(int64_t, int64_t)>& work);

}  // namespace pyshard::cpu
