#include "cuda/nvrtc/kernel.h"

#include <cxxabi.h>

#include <cstdlib>
#include <memory>
#include <string_view>

namespace pyshard::cuda {
namespace {

std::vector<Kernel*>& registry() {
  static std::vector<Kernel*> kernels;
  return kernels;
}

std::string demangle(const char* symbol) {
  const std::unique_ptr<char, void (*)(void*)> text(
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
  if (!text) throw std::runtime_error(std::string("cannot demangle ") + symbol);
  return text.get();
}

}  // namespace

Kernel::Kernel(const char* file, const std::type_info& tag, size_t argument_bytes)
    : file_(file), tag_(tag), argument_bytes_(argument_bytes) {
  registry().push_back(this);
}

const std::vector<Kernel*>& Kernel::all() { return registry(); }

// The tag reads `KernelTag<&(void pyshard::cuda::(anonymous namespace)::name<T, 4>(Argument))>`.
// A kernel that is no template may come without its return type and parameter.
std::string Kernel::name() const {
  constexpr std::string_view kAnonymous = "(anonymous namespace)::";
  std::string text = demangle(tag_.name());
  for (size_t at; (at = text.find(kAnonymous)) != text.npos;) text.erase(at, kAnonymous.size());
  const size_t begin = text.find("pyshard::", text.find('<'));
  size_t end = begin;
  for (int depth = 0; depth > 0 || (text.at(end) != '(' && text.at(end) != '>'); ++end) {
    depth += (text.at(end) == '<') - (text.at(end) == '>');
  }
  return text.substr(begin, end - begin);
}

driver::Function Kernel::on(int device) {
  {
    const std::shared_lock reading(mutex_);
    if (const auto found = by_device_.find(device); found != by_device_.end()) return found->second;
  }
  const std::unique_lock writing(mutex_);
  if (!by_device_.count(device)) {
    const int capability = driver::compute_capability(device);
    if (!by_capability_.count(capability)) {
      by_capability_.emplace(capability, nvrtc::compile(file_, name(), capability));
    }
    const nvrtc::Cubin& cubin = by_capability_.at(capability);
    by_device_.emplace(device, driver::load(device, cubin.image, cubin.symbol));
  }
  return by_device_.at(device);
}

}  // namespace pyshard::cuda
