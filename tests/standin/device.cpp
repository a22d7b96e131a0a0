#include "device.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <utility>
#include <vector>

// Null unless AddressSanitizer is loaded.
extern "C" __attribute__((weak)) void __asan_poison_memory_region(const void*, size_t);

namespace standin {
namespace {

// torch's allocator aligns to this too. As much again lies unused on either side.
constexpr size_t kAlignment = 512;
// Tests of large offsets touch only a few pages of a huge array.
constexpr size_t kMaxFilledBytes = 1 << 30;

struct Allocation {
  uintptr_t begin, end;
  int device;
};

std::mutex mutex;
auto& live = *new std::map<uintptr_t, Allocation>;  // Tensors may outlive static destructors.
std::ostringstream log;
std::atomic<bool> is_logging{false};
std::atomic<int> status_of_driver{0};
thread_local int current = 0;
thread_local AccessMeter* meter = nullptr;

// The latest one. It keeps all memory that was freed during its capture.
struct Graph {
  std::vector<std::function<void()>> work;
  std::vector<void*> pool;
  std::map<uintptr_t, std::string> contents_before;
};
auto& graph = *new Graph;
std::atomic<bool> is_graph_open{false};

}  // namespace

int current_device() { return current; }
void set_device(int device) { current = device; }

void* allocate(size_t bytes, int device) {
  if (bytes == 0) return nullptr;
  const size_t total = (bytes / kAlignment + 3) * kAlignment;
  char* block = static_cast<char*>(std::aligned_alloc(kAlignment, total));
  if (!block) throw std::bad_alloc();
  char* memory = block + kAlignment;
  if (bytes <= kMaxFilledBytes) std::memset(memory, 0xff, bytes);
  if (__asan_poison_memory_region) {
    __asan_poison_memory_region(block, kAlignment);
    __asan_poison_memory_region(memory + bytes, total - kAlignment - bytes);
  }
  const auto begin = reinterpret_cast<uintptr_t>(memory);
  const std::lock_guard lock(mutex);
  live[begin] = {begin, begin + bytes, device};
  return memory;
}

void release(void* memory) {
  if (!memory) return;
  const std::lock_guard lock(mutex);
  if (is_graph_open) return graph.pool.push_back(memory);
  live.erase(reinterpret_cast<uintptr_t>(memory));
  std::free(static_cast<char*>(memory) - kAlignment);
}

bool is_capturing() { return is_graph_open; }
void capture(std::function<void()> work) { graph.work.push_back(std::move(work)); }

void record(const Launch& launch) {
  if (launch.waits && is_graph_open) throw std::runtime_error(launch.name + " waits in a capture");
  const std::lock_guard lock(mutex);
  if (!is_logging) return;
  log << std::boolalpha << R"({"name": ")" << launch.name << R"(", "bytes": )" << launch.bytes
      << R"(, "waits": )" << launch.waits << R"(, "is_aligned": )" << launch.is_aligned
      << R"(, "stream": )" << launch.stream << "}\n";
}

struct AccessMeter::Allocations : std::vector<Allocation> {};

AccessMeter::AccessMeter(int device) : device_(device) {
  auto* ascending = new Allocations;
  const std::lock_guard lock(mutex);
  for (const auto& [begin, allocation] : live) ascending->push_back(allocation);
  allocations_ = ascending;
  meter = this;
}

AccessMeter::~AccessMeter() {
  meter = nullptr;
  delete allocations_;
}

// What is far from every allocation is a register, an argument or shared memory.
void AccessMeter::see(uintptr_t address, size_t size, bool is_load) {
  const auto is_before = [&](const Allocation& each) { return each.end + kAlignment <= address; };
  const auto near = std::partition_point(allocations_->begin(), allocations_->end(), is_before);
  if (near == allocations_->end() || address < near->begin - kAlignment) return;
  if (address < near->begin || address + size > near->end) fault_ = "it left an array";
  if (near->device != device_) fault_ = "it used another device's memory";
  if (is_logging && is_load && size <= 8) {
    // A warp whose lanes all load one number moves it once.
    const unsigned thread = position().thread;
    const unsigned last =
        std::exchange(readers_.try_emplace(address, thread).first->second, thread);
    if (last != thread && last / 32 == thread / 32) return;
  }
  bytes_ += size;
}

int driver_status() { return status_of_driver; }

const char* describe_status(int status) {
  switch (status) {
    case kInvalidConfiguration:
      return "invalid configuration argument";
    case 35:
      return "CUDA driver version is insufficient for CUDA runtime version";
    case 209:
      return "no kernel image is available for execution on the device";
    case 222:
      return "the provided PTX was compiled with an unsupported toolchain";
    default:
      return last_fault();
  }
}

}  // namespace standin

extern "C" {

// For Python.
int standin_current_device() { return standin::current; }
void standin_set_device(int device) { standin::current = device; }
void standin_set_driver_status(int status) { standin::status_of_driver = status; }

void standin_start_log() {
  const std::lock_guard lock(standin::mutex);
  standin::log.str("");
  standin::is_logging = true;
}

// A line of JSON for each launch.
const char* standin_finish_log() {
  static std::string text;
  const std::lock_guard lock(standin::mutex);
  standin::is_logging = false;
  text = standin::log.str();
  return text.c_str();
}

void standin_begin_capture() {
  using namespace standin;
  Graph last = std::exchange(graph, {});
  for (void* memory : last.pool) release(memory);
  const std::lock_guard lock(mutex);
  for (const auto& [begin, each] : live) {
    graph.contents_before[begin].assign(reinterpret_cast<char*>(begin), each.end - begin);
  }
  is_graph_open = true;
}

void standin_end_capture() {
  using namespace standin;
  is_graph_open = false;
  for (const auto& [begin, contents] : std::exchange(graph.contents_before, {})) {
    contents.copy(reinterpret_cast<char*>(begin), contents.size());
  }
}

void standin_replay() {
  for (const auto& work : standin::graph.work) work();
}

// For code that was compiled with -fsanitize=kernel-address.
void __asan_loadN_noabort(uintptr_t address, size_t size) {
  if (standin::meter) standin::meter->see(address, size, true);
}
void __asan_storeN_noabort(uintptr_t address, size_t size) {
  if (standin::meter) standin::meter->see(address, size, false);
}

#define STANDIN_ACCESS(size)                                                                   \
  void __asan_load##size##_noabort(uintptr_t address) { __asan_loadN_noabort(address, size); } \
  void __asan_store##size##_noabort(uintptr_t address) { __asan_storeN_noabort(address, size); }
STANDIN_ACCESS(1)
STANDIN_ACCESS(2)
STANDIN_ACCESS(4)
STANDIN_ACCESS(8)
STANDIN_ACCESS(16)

void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}

}  // extern "C"
