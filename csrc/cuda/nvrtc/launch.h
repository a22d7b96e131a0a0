// Launching a kernel that NVRTC compiles, from a .cu file that the host compiler builds.
#pragma once

#include "cuda/api.h"
#include "cuda/nvrtc/builtins.h"
#include "cuda/nvrtc/kernel.h"

#define PYSHARD_KERNEL(...) kernel_instance<__VA_ARGS__>

namespace pyshard::cuda {

template <class Argument>
struct KernelTaking : Kernel {
  KernelTaking(const char* file, const std::type_info& tag) : Kernel(file, tag, sizeof(Argument)) {}
};

template <class Argument>
Argument argument_of(void (*kernel)(Argument));

// Each instantiation that the launch code names is constructed when the extension loads, so
// `Kernel::all()` is complete. None is destroyed, since a thread may launch while the process
// exits.
template <auto kKernel>
static auto* const kernel_instance =
    new KernelTaking<decltype(argument_of(kKernel))>(__BASE_FILE__, typeid(KernelTag<kKernel>));

template <class Argument>
void launch_kernel(KernelTaking<Argument>* kernel, int64_t blocks, int threads, Stream stream,
                   const Argument& argument) {
  static_assert(sizeof(Argument) <= kMaxArgumentBytes);
  driver::launch(kernel->on(stream.device), min_of<int64_t>(blocks, INT32_MAX), threads,
                 stream.handle, &argument);
}

}  // namespace pyshard::cuda
