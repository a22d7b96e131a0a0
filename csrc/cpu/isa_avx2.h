#pragma once

// GCC 12 reports its own headers' deliberately undefined vectors (bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "core/dtype.h"

namespace pyshard::cpu {
namespace {  // Internal linkage: two translation units compile this with different flags.

struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr bool kStreams = true;
  template <class T>
  static constexpr int kSquare = sizeof(T) == 2 || sizeof(T) == 4 ? 8
                                 : sizeof(T) == 8                 ? 4
                                                                  : 1;

  static __m128i load16(const char* p) { return _mm_loadu_si128((const __m128i*)p); }
  static __m256i load32(const char* p) { return _mm256_loadu_si256((const __m256i*)p); }
  template <bool kStream = false>
  static void store16(char* p, __m128i x) {
    kStream ? _mm_stream_si128((__m128i*)p, x) : _mm_storeu_si128((__m128i*)p, x);
  }
  template <bool kStream = false>
  static void store32(char* p, __m256i x) {
    kStream ? _mm256_stream_si256((__m256i*)p, x) : _mm256_storeu_si256((__m256i*)p, x);
  }

  template <class T>
  static __m256 load_floats(const char* from) {
    if constexpr (std::is_same_v<T, Float16>) {
      return _mm256_cvtph_ps(load16(from));
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load16(from)), 16));
    } else if constexpr (std::is_same_v<T, double>) {
      return _mm256_set_m128(_mm256_cvtpd_ps(_mm256_castsi256_pd(load32(from + 32))),
                             _mm256_cvtpd_ps(_mm256_castsi256_pd(load32(from))));
    } else {
      return _mm256_castsi256_ps(load32(from));
    }
  }

  template <class T, bool kStream = false>
  static void store_floats(char* to, __m256 x) {
    if constexpr (std::is_same_v<T, Float16>) {
      store16<kStream>(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      const __m256i bits = _mm256_castps_si256(x);
      const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
      const __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
      const __m256i y = _mm256_blendv_epi8(_mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16),
                                           _mm256_set1_epi32(0x7fc0),
                                           _mm256_castps_si256(_mm256_cmp_ps(x, x, _CMP_UNORD_Q)));
      store16<kStream>(to,
                       _mm_packus_epi32(_mm256_castsi256_si128(y), _mm256_extracti128_si256(y, 1)));
    } else if constexpr (std::is_same_v<T, double>) {
      store32<kStream>(to, _mm256_castpd_si256(_mm256_cvtps_pd(_mm256_castps256_ps128(x))));
      store32<kStream>(to + 32, _mm256_castpd_si256(_mm256_cvtps_pd(_mm256_extractf128_ps(x, 1))));
    } else {
      store32<kStream>(to, _mm256_castps_si256(x));
    }
  }

  static void stream_line(char* to, const char* from) {
    _mm256_stream_si256((__m256i*)to, load32(from));
    _mm256_stream_si256((__m256i*)(to + 32), load32(from + 32));
  }

  static void fence() { _mm_sfence(); }

  template <class T>
  static void transpose_square(char* dst, int64_t dst_stride, const char* src, int64_t src_stride) {
    // Half of source row `low`, beside the same half of row `high`. Loading them this way does
    // the only step that would have to cross the 128-bit lanes.
    const auto halves = [&](int low, int high, int half) {
      return _mm256_set_m128i(load16(src + high * src_stride + 16 * half),
                              load16(src + low * src_stride + 16 * half));
    };
    // Transposes the 4 x 4 words of 32 bits in each lane.
    const auto transpose_lanes = [](__m256i(&v)[4]) {
      const __m256i a = _mm256_unpacklo_epi32(v[0], v[1]), b = _mm256_unpacklo_epi32(v[2], v[3]);
      const __m256i c = _mm256_unpackhi_epi32(v[0], v[1]), d = _mm256_unpackhi_epi32(v[2], v[3]);
      v[0] = _mm256_unpacklo_epi64(a, b), v[1] = _mm256_unpackhi_epi64(a, b);
      v[2] = _mm256_unpacklo_epi64(c, d), v[3] = _mm256_unpackhi_epi64(c, d);
    };
    __m256i v[4];
    if constexpr (sizeof(T) == 2) {
      // Interleaving two source rows makes 32-bit words: target rows 0-3 low, and 4-7 high.
      for (int i = 0; i < 4; ++i) {
        const __m128i a = load16(src + 2 * i * src_stride);
        const __m128i b = load16(src + (2 * i + 1) * src_stride);
        v[i] = _mm256_set_m128i(_mm_unpackhi_epi16(a, b), _mm_unpacklo_epi16(a, b));
      }
      transpose_lanes(v);
      for (int i = 0; i < 4; ++i) {
        store16(dst + i * dst_stride, _mm256_castsi256_si128(v[i]));
        store16(dst + (i + 4) * dst_stride, _mm256_extracti128_si256(v[i], 1));
      }
    } else if constexpr (sizeof(T) == 4) {
      for (int half = 0; half < 2; ++half) {
        for (int i = 0; i < 4; ++i) v[i] = halves(i, i + 4, half);
        transpose_lanes(v);
        for (int i = 0; i < 4; ++i) store32(dst + (4 * half + i) * dst_stride, v[i]);
      }
    } else if constexpr (sizeof(T) == 8) {
      for (int half = 0; half < 2; ++half) {
        const __m256i a = halves(0, 2, half), b = halves(1, 3, half);
        store32(dst + 2 * half * dst_stride, _mm256_unpacklo_epi64(a, b));
        store32(dst + (2 * half + 1) * dst_stride, _mm256_unpackhi_epi64(a, b));
      }
    } else {
      store(dst, load<T>(src));
    }
  }
};

}  // namespace
}  // namespace pyshard::cpu
