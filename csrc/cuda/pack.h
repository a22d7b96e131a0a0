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

// Whether every row of a compact matrix is a whole number of aligned packs.
template <class T, int N>
PYSHARD_INLINE bool has_packs(const void* matrix, int64_t width) {
  return width % N == 0 && is_aligned(matrix, N * sizeof(T));
}

// The address must be aligned to the whole pack.
template <class T, int N>
PYSHARD_INLINE Pack<T, N> load_pack(const void* from) {
  return *static_cast<const Pack<T, N>*>(from);
}

template <class T, int N>
PYSHARD_INLINE void store_pack(void* to, const Pack<T, N>& pack) {
  *static_cast<Pack<T, N>*>(to) = pack;
}

}  // namespace pyshard::cuda
