// One instantiation of a kernel, which is compiled and loaded when a device first needs it.
#pragma once

#include <map>
#include <mutex>
#include <shared_mutex>
#include <typeinfo>

#include "cuda/nvrtc/compiler.h"
#include "cuda/nvrtc/driver.h"

namespace pyshard::cuda {

// A type whose name spells a kernel's, with its template arguments.
template <auto kKernel>
struct KernelTag {};

class Kernel {
 public:
  // Adds the kernel to `all()`.
  Kernel(const char* file, const std::type_info& tag, size_t argument_bytes);

  static const std::vector<Kernel*>& all();

  // Such as "pyshard::cuda::move_kernel<float, pyshard::Float16>".
  std::string name() const;
  size_t argument_bytes() const { return argument_bytes_; }

  // Any thread may call this. It waits only while this same kernel is being compiled.
  driver::Function on(int device);

 private:
  const char* const file_;
  const std::type_info& tag_;
  const size_t argument_bytes_;

  std::shared_mutex mutex_;
  std::map<int, nvrtc::Cubin> by_capability_;
  std::map<int, driver::Function> by_device_;
};

}  // namespace pyshard::cuda
