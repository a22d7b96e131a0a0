// Several adjacent elements, moved by one instruction.
#pragma once

#include "core/dtype.h"

namespace pyshard::cuda {

template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

PYSHARD_INLINE bool is_aligned(const void* address, size_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

// A misaligned pack faults on a GPU, so the emulator must not let one pass. Misaligned elements
// are another matter: only host arrays can have them.
template <class T, int N>
PYSHARD_INLINE void require_alignment([[maybe_unused]] const char* address) {
#ifndef __CUDA_ARCH__
  if (is_aligned(address, sizeof(T)) && !is_aligned(address, sizeof(T) * N)) {
    throw std::logic_error("misaligned pack");
  }
#endif
}

template <class T, int N>
PYSHARD_INLINE Pack<T, N> load_pack(const char* from) {
  require_alignment<T, N>(from);
  return load<Pack<T, N>>(from);
}

template <class T, int N>
PYSHARD_INLINE void store_pack(char* to, const Pack<T, N>& pack) {
  require_alignment<T, N>(to);
  store(to, pack);
}

}  // namespace pyshard::cuda
