// A shared library that is opened at run time, so that the extension loads without it.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <type_traits>

namespace pyshard::cuda {

// It is never closed, since other threads may be inside it when the process exits.
class Library {
 public:
  explicit Library(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_NOW)) {
    if (!handle_) throw std::runtime_error(dlerror());
  }

  template <class Function>
  Function* find(const char* name) const {
    void* address = dlsym(handle_, name);
    if (!address) throw std::runtime_error(dlerror());
    return reinterpret_cast<Function*>(address);
  }

 private:
  void* handle_;
};

}  // namespace pyshard::cuda

// Declares a member that points to the function of this name in the member `library`.
#define PYSHARD_IMPORT(name, ...) \
  std::add_pointer_t<__VA_ARGS__> const name = library.find<__VA_ARGS__>(#name)
