// Element types, and conversions between them that round as torch does.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

// Always inlined, because translation units built for different instruction sets share these
// functions: an out-of-line AVX copy could be the one that the linker keeps for all of them.
#ifdef __CUDACC__
#define PYSHARD_INLINE __host__ __device__ __forceinline__
#else
#define PYSHARD_INLINE inline __attribute__((always_inline))
#endif

namespace pyshard {

// Anything that is not one of the four convertible types is opaque, and copied bit for bit.
enum class Scalar : uint8_t { kOpaque, kFloat16, kBFloat16, kFloat32, kFloat64 };

struct DType {
  Scalar scalar;
  int size;

  bool operator==(DType other) const { return scalar == other.scalar && size == other.size; }
};

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
struct alignas(16) Bytes16 {
  uint64_t low, high;
};

template <class T>
PYSHARD_INLINE T min_of(T a, T b) {
  return a < b ? a : b;
}

template <class T>
PYSHARD_INLINE T max_of(T a, T b) {
  return a > b ? a : b;
}

// <cmath>'s overloads are inline functions, which may not be shared as the comment above explains.
PYSHARD_INLINE float square_root(float x) { return sqrtf(x); }
PYSHARD_INLINE double square_root(double x) { return sqrt(x); }
PYSHARD_INLINE float exponential(float x) { return expf(x); }
PYSHARD_INLINE double exponential(double x) { return exp(x); }
PYSHARD_INLINE float logarithm(float x) { return logf(x); }
PYSHARD_INLINE double logarithm(double x) { return log(x); }
PYSHARD_INLINE float logarithm_of_1_plus(float x) { return log1pf(x); }
PYSHARD_INLINE double logarithm_of_1_plus(double x) { return log1p(x); }
PYSHARD_INLINE float sine_of(float x) { return sinf(x); }
PYSHARD_INLINE double sine_of(double x) { return sin(x); }
PYSHARD_INLINE float cosine_of(float x) { return cosf(x); }
PYSHARD_INLINE double cosine_of(double x) { return cos(x); }
PYSHARD_INLINE float arc_cosine(float x) { return acosf(x); }
PYSHARD_INLINE double arc_cosine(double x) { return acos(x); }

PYSHARD_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Returns the first position in an ascending array whose value is not below `value`.
PYSHARD_INLINE int64_t lower_bound(const int64_t* values, int64_t count, int64_t value) {
  int64_t low = 0, high = count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (values[middle] < value) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// How many independent items an op has, and about how many bytes each item moves.
struct WorkSize {
  int64_t items, item_bytes;
};

template <class To, class From>
PYSHARD_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Host arrays may be unaligned. Device arrays may not, and are checked before a launch.
template <class T>
PYSHARD_INLINE T load(const char* from) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const T*>(from);
#else
  T value;
  memcpy(&value, from, sizeof value);
  return value;
#endif
}

template <class T>
PYSHARD_INLINE void store(char* to, T value) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<T*>(to) = value;
#else
  memcpy(to, &value, sizeof value);
#endif
}

PYSHARD_INLINE float to_float(float x) { return x; }
PYSHARD_INLINE float to_float(double x) { return static_cast<float>(x); }
PYSHARD_INLINE float to_float(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
PYSHARD_INLINE float to_float(Float16 x) {
#ifdef __CUDA_ARCH__
  float result;  // In PTX, because NVRTC comes without cuda_fp16.h.
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
#else
  const uint32_t magnitude = x.bits & 0x7fffu;
  const uint32_t rebias = magnitude >= 0x7c00u ? 255 - 31 : 127 - 15;
  const uint32_t normal = (magnitude << 13) + (rebias << 23);
  const auto subnormal = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  return bit_cast<float>((x.bits & 0x8000u) << 16 | (magnitude < 0x400u ? subnormal : normal));
#endif
}

PYSHARD_INLINE BFloat16 to_bfloat16(float x) {
  const auto bits = bit_cast<uint32_t>(x);
  const uint32_t nearest_even = (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  return {static_cast<uint16_t>(x != x ? 0x7fc0u : nearest_even)};
}

PYSHARD_INLINE Float16 to_float16(float x) {
#ifdef __CUDA_ARCH__
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return {bits};
#else
  const auto bits = bit_cast<uint32_t>(x);
  const uint32_t magnitude = bits & 0x7fffffffu;
  const uint32_t normal = (magnitude - ((127u - 15) << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  // Floats next to 0.5 are 2^-24 apart, as float16's subnormals are, so the addition rounds.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000u;
  const uint32_t finite = magnitude < 0x38800000u ? subnormal : min_of(normal, 0x7c00u);
  return {static_cast<uint16_t>((bits >> 16 & 0x8000u) | (x != x ? 0x7e00u : finite))};
#endif
}

// float64 reaches 16 bits through float32, so it rounds twice. torch does the same.
template <class To, class From>
PYSHARD_INLINE To convert(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (std::is_same_v<To, Float16>) {
    return to_float16(to_float(x));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return to_bfloat16(to_float(x));
  } else {
    return to_float(x);
  }
}

// The type in which arithmetic on elements of type T accumulates, like torch's acc_type.
template <class T>
using AccType = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
PYSHARD_INLINE AccType<T> widened(T x) {
  return convert<AccType<T>>(x);
}

#ifndef __CUDACC_RTC__
// Calls `f` with a value of the C++ type that `scalar` names.
template <class F>
void visit_float(Scalar scalar, F&& f) {
  switch (scalar) {
    case Scalar::kFloat16:
      return f(Float16{});
    case Scalar::kBFloat16:
      return f(BFloat16{});
    case Scalar::kFloat32:
      return f(float{});
    case Scalar::kFloat64:
      return f(double{});
    case Scalar::kOpaque:
      break;
  }
  throw std::invalid_argument("only float64, float32, float16 and bfloat16 can be converted");
}

// Calls `f(source, target)` with values of the types that a kernel moves: the two float types for
// a conversion, or twice an integer of the right width for a copy.
template <class F>
void visit_pair(DType source, DType target, F&& f) {
  if (source == target) {
    switch (source.size) {
      case 1:
        return f(uint8_t{}, uint8_t{});
      case 2:
        return f(uint16_t{}, uint16_t{});
      case 4:
        return f(uint32_t{}, uint32_t{});
      case 8:
        return f(uint64_t{}, uint64_t{});
      default:
        return f(Bytes16{}, Bytes16{});
    }
  }
  visit_float(source.scalar, [&](auto from) {
    visit_float(target.scalar, [&](auto to) {
      if constexpr (!std::is_same_v<decltype(from), decltype(to)>) f(from, to);
    });
  });
}
#endif

}  // namespace pyshard
