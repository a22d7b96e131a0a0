#include "cpu/threads.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <list>
#include <mutex>
#include <system_error>
#include <thread>

namespace pyshard::cpu {
namespace {

constexpr int64_t kBytesPerThread = 512 << 10;
// Enough shares to even out a slow thread, yet long ones: two threads that fault in the same huge
// page both clear it.
constexpr int64_t kSharesPerThread = 16;

// The CPUs that a thread may run on.
class Affinity {
 public:
  // Of the calling thread.
  Affinity() {
#ifdef __linux__
    is_known_ = sched_getaffinity(0, sizeof mask_, &mask_) == 0;
#endif
  }

  long count() const {
#ifdef __linux__
    if (is_known_) return CPU_COUNT(&mask_);
#endif
    return std::max(1u, std::thread::hardware_concurrency());
  }

  // Moves the calling thread, whose affinity this is, to the CPUs of `other`.
  void follow([[maybe_unused]] const Affinity& other) {
#ifdef __linux__
    if (!other.is_known_ || CPU_EQUAL(&mask_, &other.mask_)) return;
    if (sched_setaffinity(0, sizeof mask_, &other.mask_) == 0) mask_ = other.mask_;
#endif
  }

 private:
#ifdef __linux__
  cpu_set_t mask_{};
  bool is_known_ = false;
#endif
};

// One call of `parallel_for`.
struct Job {
  const Work& work;
  const int64_t count, share;
  int vacancies;    // Helpers that may still join.
  int helpers = 0;  // Those that are at work.
  Affinity affinity{};
  std::atomic<int64_t> next{0};
  std::atomic<bool> has_failed{false};
  std::exception_ptr failure{};

  void drain() {
    try {
      for (int64_t begin; (begin = next.fetch_add(share)) < count;) {
        work(begin, std::min(begin + share, count));
      }
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  }
};

class Pool {
 public:
  void run(Job& job) {
    std::unique_lock lock(mutex_);
    const int wanted = job.vacancies;
    grow_to(wanted);
    open_.push_back(&job);
    lock.unlock();
    for (int i = 0; i < wanted; ++i) posted_.notify_one();

    job.drain();

    lock.lock();
    open_.remove(&job);  // A helper that has not woken by now is not waited for.
    finished_.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  void grow_to(int size) {
    try {
      for (; size_ < size; ++size_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // The process may start no more threads. Those that it has will do all the work.
    }
  }

  [[noreturn]] void serve() {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "pyshard");
#endif
    Affinity affinity;
    std::unique_lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [&] { return !open_.empty(); });
      Job& job = *open_.front();
      if (--job.vacancies == 0) open_.pop_front();
      ++job.helpers;
      lock.unlock();

      affinity.follow(job.affinity);
      job.drain();

      lock.lock();
      if (--job.helpers == 0) finished_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  std::list<Job*> open_;  // The jobs that have vacancies.
  int size_ = 0;
};

// Never destroyed, since its threads sleep in it until the process ends. A forked child has none
// of those threads, and may have been copied while one held the mutex, so it takes a new pool.
Pool* pool = new Pool;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });

// What `#pragma omp parallel` calls. GCC's, LLVM's and Intel's runtimes all have it.
using OpenMpParallel = void(void (*body)(void*), void* data, unsigned threads, unsigned flags);

// The framework has loaded it by the first call. Linking our own could start a second team.
OpenMpParallel* openmp_parallel() {
#ifdef __SANITIZE_THREAD__
  return nullptr;  // The sanitizer cannot see that runtime's barriers.
#else
  static void* const address = dlsym(RTLD_DEFAULT, "GOMP_parallel");
  return reinterpret_cast<OpenMpParallel*>(address);
#endif
}

Job job_for(int64_t count, int threads, const Work& work) {
  return {work, count, std::max<int64_t>(1, count / (threads * kSharesPerThread)), threads - 1};
}

}  // namespace

int thread_limit() {
  const char* setting = std::getenv("OMP_NUM_THREADS");
  const long requested = setting ? std::strtol(setting, nullptr, 10) : 0;
  const long usable = Affinity().count();
  return static_cast<int>(requested > 0 ? std::min(requested, usable) : usable);
}

int threads_for(int64_t bytes, int limit) {
  return static_cast<int>(std::clamp<int64_t>(bytes / kBytesPerThread, 1, std::max(limit, 1)));
}

void parallel_for(int64_t count, int threads, const Work& work) {
  if (threads <= 1 || count <= 1) return work(0, count);
  Job job = job_for(count, threads, work);
  pool->run(job);
  if (job.failure) std::rethrow_exception(job.failure);
}

void parallel_for_beside_openmp(int64_t count, int threads, int team_size, const Work& work) {
  if (threads <= 1 || !openmp_parallel()) return parallel_for(count, threads, work);
  Job job = job_for(count, threads, work);
  // The whole team, since asking for fewer would end the others' threads.
  openmp_parallel()([](void* data) { static_cast<Job*>(data)->drain(); }, &job, team_size, 0);
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace pyshard::cpu
