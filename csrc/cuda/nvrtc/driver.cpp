#include "cuda/nvrtc/driver.h"

#include "cuda/nvrtc/library.h"

namespace pyshard::cuda::driver {
namespace {

enum Attribute { kCapabilityMajor = 75, kCapabilityMinor = 76 };

using Device = int;
using Handle = void*;

// As in cuda.h, which the build may not have.
struct Api {
  Library library{"libcuda.so.1"};
  PYSHARD_IMPORT(cuInit, int(unsigned));
  PYSHARD_IMPORT(cuGetErrorString, int(int, const char**));
  PYSHARD_IMPORT(cuDeviceGetCount, int(int*));
  PYSHARD_IMPORT(cuDeviceGet, int(Device*, int));
  PYSHARD_IMPORT(cuDeviceGetName, int(char*, int, Device));
  PYSHARD_IMPORT(cuDeviceGetAttribute, int(int*, Attribute, Device));
  PYSHARD_IMPORT(cuDevicePrimaryCtxRetain, int(Handle*, Device));
  PYSHARD_IMPORT(cuCtxPushCurrent_v2, int(Handle));
  PYSHARD_IMPORT(cuCtxPopCurrent_v2, int(Handle*));
  PYSHARD_IMPORT(cuModuleLoadData, int(Handle*, const void*));
  PYSHARD_IMPORT(cuModuleGetFunction, int(Handle*, Handle, const char*));
  PYSHARD_IMPORT(cuLaunchKernel, int(Handle, unsigned, unsigned, unsigned, unsigned, unsigned,
                                     unsigned, unsigned, Handle, void**, void**));

  Api() { check(cuInit(0)); }

  void check(int status) const {
    if (status == 0) return;
    const char* text = nullptr;
    cuGetErrorString(status, &text);
    throw std::runtime_error(std::string(text ? text : "unknown error") + " (CUDA error " +
                             std::to_string(status) + ")");
  }

  Device device(int ordinal) const {
    Device found = 0;
    check(cuDeviceGet(&found, ordinal));
    return found;
  }
};

const Api& api() {
  static const Api opened;
  return opened;
}

// Makes a context current for as long as it lives. The thread may have had another, or none.
class ContextGuard {
 public:
  explicit ContextGuard(Handle context) { api().check(api().cuCtxPushCurrent_v2(context)); }
  ContextGuard(const ContextGuard&) = delete;
  ~ContextGuard() {
    Handle popped = nullptr;
    api().cuCtxPopCurrent_v2(&popped);
  }
};

}  // namespace

std::vector<std::string> device_names() {
  const Api& cu = api();
  int count = 0;
  cu.check(cu.cuDeviceGetCount(&count));
  std::vector<std::string> names;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    char name[256];
    cu.check(cu.cuDeviceGetName(name, sizeof name, cu.device(ordinal)));
    names.emplace_back(name);
  }
  return names;
}

int compute_capability(int device) {
  const Api& cu = api();
  int major = 0, minor = 0;
  cu.check(cu.cuDeviceGetAttribute(&major, kCapabilityMajor, cu.device(device)));
  cu.check(cu.cuDeviceGetAttribute(&minor, kCapabilityMinor, cu.device(device)));
  return 10 * major + minor;
}

Function load(int device, const std::string& image, const std::string& symbol) {
  const Api& cu = api();
  Function function{};
  // Never released, since the module would go with the context.
  cu.check(cu.cuDevicePrimaryCtxRetain(&function.context, cu.device(device)));
  const ContextGuard guard(function.context);
  Handle module = nullptr;
  cu.check(cu.cuModuleLoadData(&module, image.data()));
  cu.check(cu.cuModuleGetFunction(&function.handle, module, symbol.c_str()));
  return function;
}

void launch(Function function, unsigned blocks, unsigned threads, uintptr_t stream,
            const void* argument) {
  const Api& cu = api();
  const ContextGuard guard(function.context);
  void* arguments[] = {const_cast<void*>(argument)};
  cu.check(cu.cuLaunchKernel(function.handle, blocks, 1, 1, threads, 1, 1, /*shared bytes=*/0,
                             reinterpret_cast<Handle>(stream), arguments, nullptr));
}

}  // namespace pyshard::cuda::driver
