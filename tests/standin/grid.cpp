// Runs a kernel's grid. Each block has a host thread, and each of its threads a fiber on that.
//
// A fiber runs until it reaches a barrier or a shuffle. That is far quicker than 256 host threads
// on a few cores, and a missing barrier gives a wrong result every time, not now and then.
// ThreadSanitizer takes each fiber for a thread, ordered with the others by barriers alone.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <mutex>
#include <thread>
#include <vector>

#include "device.h"

// Null unless that sanitizer is loaded.
extern "C" {
__attribute__((weak)) void __asan_init();
__attribute__((weak)) void* __tsan_get_current_fiber();
__attribute__((weak)) void* __tsan_create_fiber(unsigned flags);
__attribute__((weak)) void __tsan_switch_to_fiber(void* fiber, unsigned flags);
__attribute__((weak)) void __tsan_acquire(void* address);
__attribute__((weak)) void __tsan_release(void* address);
}

namespace standin {
namespace {

// Fewer than most launches ask for, which exercises the kernels' loops over their items.
constexpr unsigned kMaxBlocks = 3;
constexpr unsigned kMaxThreads = 1024, kWarp = 32;
constexpr size_t kStackBytes = 256 << 10;
constexpr unsigned kSwitchWithoutOrdering = 1;

// What one thread did before `publish` is visible to another after `observe`.
void publish(void* token) {
  if (__tsan_release) __tsan_release(token);
}
void observe(void* token) {
  if (__tsan_acquire) __tsan_acquire(token);
}

struct Barrier {
  unsigned arrived = 0;
  uint64_t round = 0;
};

struct Context {
  ucontext_t registers;
  void* jump[5];
  bool can_jump = false;  // A fiber's first turn begins from `registers`.
  void* sanitizer_fiber = nullptr;
};

struct Fiber {
  Context context;
  void* stack = nullptr;
  bool is_done = false;
  const Barrier* barrier = nullptr;  // Where it last waited.
  uint64_t round = 0;

  bool can_run() const { return !is_done && (!barrier || barrier->round != round); }
};

// A thread can be one round ahead of the others, so rounds take turns at two of everything.
struct Warp {
  Barrier barrier;
  uint64_t values[2][kWarp];
};

// GCC forbids __builtin_longjmp in the function that calls __builtin_setjmp.
[[gnu::noinline]] void resume(Context& to) {
  if (to.can_jump) __builtin_longjmp(to.jump, 1);
  setcontext(&to.registers);
}

// The sanitizers can follow only swapcontext, which makes a system call each time.
[[gnu::noinline]] void switch_context(Context& from, Context& to) {
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.sanitizer_fiber, kSwitchWithoutOrdering);
  if (__tsan_switch_to_fiber || __asan_init) {
    swapcontext(&from.registers, &to.registers);
    return;
  }
  from.can_jump = true;
  if (!__builtin_setjmp(from.jump)) resume(to);
}

class Block;
thread_local Block* running = nullptr;

class Block {
 public:
  // False if some threads wait for others that never come.
  bool run(Position position, const std::function<void()>& body) {
    running = this;
    position_ = position;
    body_ = &body;
    barrier_.arrived = 0;
    for (Warp& warp : warps_) warp.barrier.arrived = 0;
    if (__tsan_get_current_fiber) scheduler_.sanitizer_fiber = __tsan_get_current_fiber();
    for (unsigned thread = 0; thread < position.threads; ++thread) prepare(fibers_[thread]);

    publish(&start_token_);
    for (bool has_moved = true; has_moved;) {
      has_moved = false;
      for (unsigned first = 0; first < position.threads; first += kWarp) {
        while (advance_warp(first)) has_moved = true;
      }
    }
    observe(&end_token_);
    return std::all_of(fibers_, fibers_ + position.threads, [](auto& f) { return f.is_done; });
  }

  Position position() const { return position_; }

  void sync() {
    void* token = &barrier_tokens_[barrier_.round % 2];
    publish(token);
    wait(barrier_, position_.threads);
    observe(token);
  }

  // Every lane's value. As on a GPU, this does not order the lanes' loads and stores.
  const uint64_t* exchange(uint64_t value) {
    Warp& warp = warps_[position_.thread / kWarp];
    uint64_t* values = warp.values[warp.barrier.round % 2];
    values[position_.thread % kWarp] = value;
    wait(warp.barrier, kWarp);
    return values;
  }

 private:
  static void start_fiber() {
    Block& block = *running;
    observe(&block.start_token_);
    (*block.body_)();
    publish(&block.end_token_);
    Fiber& fiber = block.fibers_[block.position_.thread];
    fiber.is_done = true;
    switch_context(fiber.context, block.scheduler_);
  }

  static void prepare(Fiber& fiber) {
    if (!fiber.stack) {
      fiber.stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
      if (__tsan_create_fiber) fiber.context.sanitizer_fiber = __tsan_create_fiber(0);
      getcontext(&fiber.context.registers);
    }
    fiber.is_done = fiber.context.can_jump = false;
    fiber.barrier = nullptr;
    fiber.context.registers.uc_stack = {fiber.stack, 0, kStackBytes};
    makecontext(&fiber.context.registers, start_fiber, 0);
  }

  // Whether any of its lanes could run.
  bool advance_warp(unsigned first) {
    bool has_moved = false;
    for (unsigned thread = first; thread < std::min(first + kWarp, position_.threads); ++thread) {
      if (!fibers_[thread].can_run()) continue;
      position_.thread = thread;
      switch_context(scheduler_, fibers_[thread].context);
      has_moved = true;
    }
    return has_moved;
  }

  void wait(Barrier& barrier, unsigned expected) {
    Fiber& fiber = fibers_[position_.thread];
    fiber.barrier = &barrier;
    fiber.round = barrier.round;
    if (++barrier.arrived == expected) {
      barrier.arrived = 0;
      ++barrier.round;
    }
    switch_context(fiber.context, scheduler_);
  }

  Position position_{};
  const std::function<void()>* body_ = nullptr;
  Context scheduler_;
  Fiber fibers_[kMaxThreads];
  Warp warps_[kMaxThreads / kWarp];
  Barrier barrier_;
  uint64_t start_token_, end_token_, barrier_tokens_[2];
};

std::mutex one_grid_at_a_time;
Block all_blocks[kMaxBlocks];
thread_local const char* fault_of_caller = "";

}  // namespace

int run_grid(const std::string& name, unsigned blocks, unsigned threads, uintptr_t stream,
             const std::function<void()>& body) {
  if (driver_status()) return driver_status();
  if (blocks == 0 || threads == 0 || threads > kMaxThreads) return kInvalidConfiguration;
  blocks = std::min(blocks, kMaxBlocks);
  if (is_capturing()) capture([=] { run_grid(name, blocks, threads, stream, body); });

  const std::lock_guard lock(one_grid_at_a_time);
  const int device = current_device();
  int64_t bytes[kMaxBlocks] = {};
  const char* faults[kMaxBlocks] = {};
  std::vector<std::thread> hosts;
  for (unsigned b = 0; b < blocks; ++b) {
    hosts.emplace_back([&, b] {
      AccessMeter meter(device);
      const bool has_ended = all_blocks[b].run({0, threads, b, blocks}, body);
      bytes[b] = meter.bytes();
      faults[b] = has_ended ? meter.fault() : "not all threads reached a barrier or a shuffle";
    });
  }
  for (std::thread& host : hosts) host.join();

  Launch launch{name};
  launch.stream = stream;
  for (const int64_t each : bytes) launch.bytes += each;
  record(launch);
  for (const char* fault : faults) {
    if (!fault) continue;
    fault_of_caller = fault;
    return kLaunchFailure;
  }
  return 0;
}

const char* last_fault() { return fault_of_caller; }

Position position() { return running->position(); }
void sync_block() { running->sync(); }
uint64_t shuffle(uint64_t value, int source_lane) { return running->exchange(value)[source_lane]; }

unsigned ballot(bool vote) {
  const uint64_t* votes = running->exchange(vote);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < kWarp; ++lane) bits |= votes[lane] << lane;
  return bits;
}

}  // namespace standin
