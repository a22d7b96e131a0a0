#include "cpu/kernels.h"

namespace pyshard::cpu {

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> kernels;
#ifdef PYSHARD_X86
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      kernels.push_back(&kAvx512Kernels);
    }
    kernels.push_back(&kAvx2Kernels);
  }
#endif
  kernels.push_back(&kPortableKernels);
  return kernels;
}

static const Kernels* selected = supported_kernels().front();

const Kernels& selected_kernels() { return *selected; }

void select_kernels(std::string_view name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name != kernels->name) continue;
    selected = kernels;
    return;
  }
  throw std::invalid_argument("this processor has no such backend");
}

}  // namespace pyshard::cpu
