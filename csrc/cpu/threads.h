#pragma once

#include <cstdint>
#include <functional>

namespace pyshard::cpu {

// The CPUs in the calling thread's affinity mask, capped by OMP_NUM_THREADS. It reads the
// environment, so call it while holding the GIL.
int thread_limit();

// How many threads are worth waking for work on `bytes` of memory.
int threads_for(int64_t bytes, int limit);

using Work = std::function<void(int64_t begin, int64_t end)>;

// Covers [0, count) with calls of `work`, and rethrows the first exception.
//
// The calling thread takes part. Its helpers sleep between calls, and a forked child starts its
// own. Any number of threads may call this at once.
void parallel_for(int64_t count, int threads, const Work& work);

// The same on the process's OpenMP team of that size, if it has loaded a runtime. A framework's
// threads spin for a while after each matrix product, and would take the cores from our own.
void parallel_for_beside_openmp(int64_t count, int threads, int team_size, const Work& work);

}  // namespace pyshard::cpu
