// The machine's limit: a bare copy with streaming stores. Both pointers are 64-byte aligned.
#include <stddef.h>
#include <string.h>

#ifdef __AVX__
#include <immintrin.h>
void copy(__m256i* to, const __m256i* from, size_t bytes) {
  for (size_t i = 0; i < bytes / 32; ++i) _mm256_stream_si256(to + i, _mm256_load_si256(from + i));
  _mm_sfence();
}
#else
void copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }
#endif
