// What the stand-in's CUDA runtime and its torch devices share: memory, and a log of their work.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <unordered_map>

namespace standin {

constexpr int kDevices = 2;

// Of the calling thread.
int current_device();
void set_device(int device);

// New memory is full of 0xff, which is NaN in every float type.
void* allocate(size_t bytes, int device);
void release(void* memory);

// One launch of a kernel, ours or torch's.
struct Launch {
  std::string name;
  int64_t bytes = 0;       // Of device memory, read and written.
  bool waits = false;      // Whether the host would wait for it.
  bool is_aligned = true;  // For a matrix product: whether every row starts on 16 bytes.
  uintptr_t stream = 0;
};
void record(const Launch& launch);

// While a graph is captured, keeps work for its replays. The work also runs now, so that torch
// learns its results' shapes, but the memory is put back as it was when the capture ends.
bool is_capturing();
void capture(std::function<void()> work);

// Watches the loads and stores of the calling thread while it lives.
class AccessMeter {
 public:
  explicit AccessMeter(int device);
  ~AccessMeter();

  void see(uintptr_t address, size_t size, bool is_load);
  int64_t bytes() const { return bytes_; }
  const char* fault() const { return fault_; }

 private:
  struct Allocations;
  const Allocations* allocations_;
  const int device_;
  // The thread that last loaded each single number, while there is a log to count bytes for.
  std::unordered_map<uintptr_t, unsigned> readers_;
  int64_t bytes_ = 0;
  const char* fault_ = nullptr;
};

// The status of the runtime's calls: 0, unless a test has asked for a driver that does not fit.
int driver_status();
const char* describe_status(int status);

constexpr int kInvalidConfiguration = 9, kLaunchFailure = 719;

// Runs `body` once for each thread of a grid, and returns CUDA's status.
int run_grid(const std::string& name, unsigned blocks, unsigned threads, uintptr_t stream,
             const std::function<void()>& body);
const char* last_fault();

// For the threads of a kernel.
struct Position {
  unsigned thread, threads, block, blocks;
};
Position position();
void sync_block();
uint64_t shuffle(uint64_t value, int source_lane);
unsigned ballot(bool vote);

}  // namespace standin
