// A libcuda.so.1 that runs nothing. It reads real cubins, refuses what NVIDIA's driver refuses, and
// records each load and launch as a line of JSON.
//
// FAKE_CUDA_DEVICES lists the cards' compute capabilities, such as "90 70".
#include <elf.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

namespace {

enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kNotInitialized = 3,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kNotFound = 500,
};

struct Context {
  int device, capability;
};

struct Function {
  const Context* context;
  std::string symbol;
  unsigned argument_bytes = 0, max_threads = 1024;
};

using Module = std::map<std::string, Function>;

// A device's handle is not its ordinal, so that a caller cannot take one for the other.
constexpr int kFirstHandle = 1000;

std::mutex mutex;
std::deque<Context> primary_contexts;
std::deque<Module> modules;
std::string log;
std::atomic<bool> is_initialized{false};
std::atomic<int> load_status{kSuccess}, launch_status{kSuccess};
thread_local std::vector<const Context*> stack;

int check_device(int handle) {
  if (!is_initialized) return kNotInitialized;
  const size_t ordinal = handle - kFirstHandle;
  return ordinal < primary_contexts.size() ? kSuccess : kInvalidDevice;
}

template <class T>
T read(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// A kernel's `.nv.info` section is a list of records: a format, an attribute, and 16 bits that are
// either the value or, in format 4, the size of the value that follows.
void read_attributes(const char* at, const char* end, Function& function) {
  constexpr char kSized = 4, kMaxThreads = 0x05, kParameterBytes = 0x19;
  while (at < end) {
    const auto value = read<uint16_t>(at + 2);
    if (at[1] == kParameterBytes) function.argument_bytes = value;
    if (at[1] == kMaxThreads) function.max_threads = read<uint32_t>(at + 4);
    at += 4 + (at[0] == kSized ? value : 0);
  }
}

void record(const char* call, const Function& function, const std::string& details) {
  const std::lock_guard lock(mutex);
  log += std::string("{\"call\": \"") + call + "\", \"symbol\": \"" + function.symbol +
         "\", \"device\": " + std::to_string(function.context->device) + ", " + details + "}\n";
}

}  // namespace

extern "C" {

// The lines since the last call.
const char* fake_take_log() {
  static std::string taken;
  const std::lock_guard lock(mutex);
  taken.clear();
  taken.swap(log);
  return taken.c_str();
}

// Loads and launches fail with these errors from now on, or work again if they are 0.
void fake_set_statuses(int load, int launch) {
  load_status = load;
  launch_status = launch;
}

int cuInit(unsigned flags) {
  if (flags != 0) return kInvalidValue;
  const std::lock_guard lock(mutex);
  if (is_initialized) return kSuccess;
  const char* setting = std::getenv("FAKE_CUDA_DEVICES");
  std::istringstream capabilities(setting ? setting : "");
  for (int each, device = 0; capabilities >> each;) primary_contexts.push_back({device++, each});
  is_initialized = !primary_contexts.empty();
  return is_initialized ? kSuccess : kNoDevice;
}

// From 12.9, NVRTC asks for the driver's cache of compiled code, and crashes if it cannot ask.
int cuGetExportTable(const void**, const void*) { return kInvalidValue; }

int cuGetErrorString(int status, const char** text) {
  static const std::map<int, const char*> texts = {
      {kNoDevice, "no CUDA-capable device is detected"},
      {kInvalidDevice, "invalid device ordinal"},
      {kInvalidImage, "device kernel image is invalid"},
  };
  *text = texts.count(status) ? texts.at(status) : nullptr;
  return *text ? kSuccess : kInvalidValue;
}

int cuDeviceGetCount(int* count) {
  if (!is_initialized) return kNotInitialized;
  *count = primary_contexts.size();
  return kSuccess;
}

int cuDeviceGet(int* handle, int ordinal) {
  *handle = kFirstHandle + ordinal;
  return check_device(*handle);
}

int cuDeviceGetName(char* name, int size, int handle) {
  if (const int status = check_device(handle)) return status;
  std::snprintf(name, size, "fake sm_%d", primary_contexts[handle - kFirstHandle].capability);
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int attribute, int handle) {
  if (const int status = check_device(handle)) return status;
  if (attribute != 75 && attribute != 76) return kInvalidValue;
  const int capability = primary_contexts[handle - kFirstHandle].capability;
  *value = attribute == 75 ? capability / 10 : capability % 10;
  return kSuccess;
}

int cuDevicePrimaryCtxRetain(const Context** context, int handle) {
  if (const int status = check_device(handle)) return status;
  *context = &primary_contexts[handle - kFirstHandle];
  return kSuccess;
}

int cuCtxGetCurrent(const Context** context) {
  *context = stack.empty() ? nullptr : stack.back();
  return kSuccess;
}

int cuCtxPushCurrent_v2(const Context* context) {
  if (!context) return kInvalidContext;
  stack.push_back(context);
  return kSuccess;
}

int cuCtxPopCurrent_v2(const Context** context) {
  if (stack.empty()) return kInvalidContext;
  *context = stack.back();
  stack.pop_back();
  return kSuccess;
}

int cuModuleLoadData(Module** result, const char* image) {
  if (stack.empty()) return kInvalidContext;
  if (load_status) return load_status;
  const auto header = read<Elf64_Ehdr>(image);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_machine != EM_CUDA) {
    return kInvalidImage;
  }
  const int architecture = header.e_flags >> (header.e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 0xff;
  const int capability = stack.back()->capability;
  if (architecture / 10 != capability / 10 || architecture > capability) return kNoBinaryForGpu;

  const auto section = [&](int i) {
    return read<Elf64_Shdr>(image + header.e_shoff + i * header.e_shentsize);
  };
  const std::string prefix = ".nv.info.";
  Module module;
  for (int i = 0; i < header.e_shnum; ++i) {
    const std::string name = image + section(header.e_shstrndx).sh_offset + section(i).sh_name;
    if (name.rfind(prefix, 0) != 0) continue;
    Function function{stack.back(), name.substr(prefix.size())};
    const char* attributes = image + section(i).sh_offset;
    read_attributes(attributes, attributes + section(i).sh_size, function);
    module.emplace(function.symbol, function);
  }
  const std::lock_guard lock(mutex);
  *result = &modules.emplace_back(std::move(module));
  return kSuccess;
}

int cuModuleGetFunction(const Function** result, const Module* module, const char* symbol) {
  if (stack.empty()) return kInvalidContext;
  if (!module->count(symbol)) return kNotFound;
  const Function& function = module->at(symbol);
  record("load", function, "\"argument_bytes\": " + std::to_string(function.argument_bytes));
  *result = &function;
  return kSuccess;
}

int cuLaunchKernel(const Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void* stream, void** arguments, void** extra) {
  if (stack.empty()) return kInvalidContext;
  if (!function || function->context != stack.back()) return kInvalidHandle;
  if (launch_status) return launch_status;
  const uint64_t blocks = uint64_t{grid_x} * grid_y * grid_z;
  const uint64_t threads = uint64_t{block_x} * block_y * block_z;
  if (blocks == 0 || grid_x > INT32_MAX || grid_y > 65535 || grid_z > 65535 || threads == 0 ||
      threads > function->max_threads || shared_bytes > 48 * 1024 || !arguments || extra) {
    return kInvalidValue;
  }
  std::ostringstream details;
  details << "\"grid\": [" << grid_x << ", " << grid_y << ", " << grid_z << "], \"block\": ["
          << block_x << ", " << block_y << ", " << block_z
          << "], \"stream\": " << reinterpret_cast<uintptr_t>(stream) << ", \"argument\": \"";
  for (unsigned i = 0; i < function->argument_bytes; ++i) {
    const uint8_t byte = static_cast<const uint8_t*>(arguments[0])[i];
    details << std::hex << byte / 16 << byte % 16;
  }
  record("launch", *function, details.str() + "\"");
  return kSuccess;
}

}  // extern "C"
