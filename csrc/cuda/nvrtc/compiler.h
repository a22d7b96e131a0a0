// Compiling one kernel with NVRTC.
#pragma once

#include <string>
#include <vector>

namespace pyshard::cuda::nvrtc {

struct Source {
  const char* name;  // As it is included, such as "core/dtype.h".
  const char* text;
};

// The build generates this function.
std::vector<Source> embedded_sources();

struct Cubin {
  std::string image;
  std::string symbol;  // The kernel's mangled name.
};

// As `load_nvrtc` in api.h.
int load(const std::string& path);

// `file` is the path that a .cu file had in the build, `kernel` is a name in C++, and `capability`
// is the card's, such as 90. The result is machine code, since only a driver as new as NVRTC could
// compile its PTX.
Cubin compile(const std::string& file, const std::string& kernel, int capability);

}  // namespace pyshard::cuda::nvrtc
