// Random numbers as integer hashes of their position, so that no rank count or device changes them.
#pragma once

#include "core/dtype.h"

namespace pyshard {

// Output number `counter` of SplitMix64, seeded with `key`.
PYSHARD_INLINE uint64_t hash64(uint64_t key, uint64_t counter) {
  uint64_t x = key + (counter + 1) * 0x9e3779b97f4a7c15u;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

// Cheaper, and with multiplications that every vector unit has. The constants are lowbias32's.
PYSHARD_INLINE uint32_t hash32(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// Fills `count` adjacent elements, the first of which is number `first` of the whole array.
struct Draw {
  char* out;
  int64_t count, first;
  uint64_t key;
  Scalar scalar;     // kOpaque for a mask of bytes.
  double parameter;  // A mask's rate, or else the standard deviation.

  Size size() const { return {count, 4}; }
};

template <class T>
PYSHARD_INLINE void draw_element(const Draw& draw, int64_t i) {
  const uint64_t bits = hash64(draw.key, draw.first + i);
  if constexpr (std::is_same_v<T, uint8_t>) {
    draw.out[i] = static_cast<int64_t>(bits >> 11) < static_cast<int64_t>(draw.parameter * 0x1p53);
  } else {
    // Four uniform numbers add up to a bell shape, with no function that devices round differently.
    const uint64_t pairs = (bits & 0x0000ffff0000ffffu) + (bits >> 16 & 0x0000ffff0000ffffu);
    const int sum = static_cast<int>(static_cast<uint32_t>(pairs + (pairs >> 32))) - 2 * 0xffff;
    const auto unit = static_cast<float>(draw.parameter * (1.7320508075688772 / 0x10000));
    store(draw.out + i * sizeof(T), convert<T>(static_cast<float>(sum) * unit));
  }
}

template <class F>
void visit_draw(const Draw& draw, F&& f) {
  draw.scalar == Scalar::kOpaque ? f(uint8_t{}) : visit_float(draw.scalar, f);
}

}  // namespace pyshard
