#include "cpu/isa_avx2.h"
#include "cpu/move_loops.h"
#include "cpu/op_loops.h"

namespace pyshard::cpu {
namespace {

// Wider conversions and stores. The transposes, which wait for memory, stay those of AVX2.
struct Avx512 : Avx2 {
  static constexpr int kLanes = 16;

  template <bool kStream>
  static void store64(char* p, __m512 x) {
    kStream ? _mm512_stream_ps((float*)p, x) : _mm512_storeu_ps(p, x);
  }

  template <class T>
  static __m512 load_floats(const char* from) {
    if constexpr (std::is_same_v<T, Float16>) {
      return _mm512_cvtph_ps(load32(from));
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load32(from)), 16));
    } else if constexpr (std::is_same_v<T, double>) {
      const __m256d low = _mm256_castps_pd(_mm512_cvtpd_ps(_mm512_loadu_pd(from)));
      const __m256d high = _mm256_castps_pd(_mm512_cvtpd_ps(_mm512_loadu_pd(from + 64)));
      return _mm512_castpd_ps(_mm512_insertf64x4(_mm512_castpd256_pd512(low), high, 1));
    } else {
      return _mm512_loadu_ps(from);
    }
  }

  template <class T, bool kStream = false>
  static void store_floats(char* to, __m512 x) {
    if constexpr (std::is_same_v<T, Float16>) {
      store32<kStream>(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      const __m512i bits = _mm512_castps_si512(x);
      const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
      const __m512i bias = _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff));
      const __m512i y =
          _mm512_mask_srli_epi32(_mm512_set1_epi32(0x7fc0), _mm512_cmp_ps_mask(x, x, _CMP_ORD_Q),
                                 _mm512_add_epi32(bits, bias), 16);
      store32<kStream>(to, _mm512_cvtepi32_epi16(y));
    } else if constexpr (std::is_same_v<T, double>) {
      const __m256 high = _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(x), 1));
      store64<kStream>(to, _mm512_castpd_ps(_mm512_cvtps_pd(_mm512_castps512_ps256(x))));
      store64<kStream>(to + 64, _mm512_castpd_ps(_mm512_cvtps_pd(high)));
    } else {
      store64<kStream>(to, x);
    }
  }

  static void stream_line(char* to, const char* from) {
    _mm512_stream_si512((__m512i*)to, _mm512_loadu_si512(from));
  }
};

}  // namespace

const Kernels kAvx512Kernels{"avx512", select_move<Avx512>, Avx512::fence, run_op};

}  // namespace pyshard::cpu
