#include "cpu/threads.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

namespace pyshard::cpu {
namespace {

constexpr int64_t kBytesPerThread = 2 << 20;
// Enough shares to even out a slow thread, yet long ones: two threads that fault in the same huge
// page both clear it.
constexpr int64_t kSharesPerThread = 16;

long usable_cpus() {
#ifdef __linux__
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) == 0) return CPU_COUNT(&mask);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

}  // namespace

int thread_limit() {
  const char* setting = std::getenv("OMP_NUM_THREADS");
  const long requested = setting ? std::strtol(setting, nullptr, 10) : 0;
  return static_cast<int>(requested > 0 ? std::min(requested, usable_cpus()) : usable_cpus());
}

int threads_for(int64_t bytes, int limit) {
  return static_cast<int>(std::clamp<int64_t>(bytes / kBytesPerThread, 1, std::max(limit, 1)));
}

void parallel_for(int64_t count, int threads, const std::function<void(int64_t, int64_t)>& work) {
  if (threads <= 1 || count <= 1) return work(0, count);

  const int64_t share = std::max<int64_t>(1, count / (threads * kSharesPerThread));
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  const auto drain = [&] {
    try {
      for (int64_t begin; (begin = next.fetch_add(share)) < count;) {
        work(begin, std::min(begin + share, count));
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };

  std::vector<std::thread> helpers;
  helpers.reserve(threads - 1);
  try {
    for (int i = 1; i < threads; ++i) helpers.emplace_back(drain);
  } catch (const std::system_error&) {
    // The process may start no more threads. Those that it has will do all the work.
  }
  drain();
  for (std::thread& helper : helpers) helper.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace pyshard::cpu
