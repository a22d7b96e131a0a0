// As much of the standard library as the kernels use. NVRTC has none, and gets this file for each
// of the standard headers that compiler.cpp lists.
#pragma once

// As on 64-bit Linux, since the host compiler spells each kernel's template arguments.
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;

#define INT32_MAX 2147483647
#define INT64_MAX 9223372036854775807L
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)

namespace std {

template <class T, T kValue>
struct integral_constant {
  static constexpr T value = kValue;
};

template <class A, class B>
constexpr bool is_same_v = false;
template <class T>
constexpr bool is_same_v<T, T> = true;

template <bool kCondition, class Then, class Else>
struct conditional {
  using type = Then;
};
template <class Then, class Else>
struct conditional<false, Then, Else> {
  using type = Else;
};
template <bool kCondition, class Then, class Else>
using conditional_t = typename conditional<kCondition, Then, Else>::type;

template <class T>
T&& declval();
template <class F, class... Arguments>
using invoke_result_t = decltype(declval<F>()(declval<Arguments>()...));

// core/op.h names it, but only the host uses it.
template <class... Alternatives>
class variant;

}  // namespace std
