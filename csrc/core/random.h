// Random numbers as integer hashes of their position, so that no rank count or device changes them.
#pragma once

#include "core/keys.h"

namespace pyshard {

// Output number `counter` of SplitMix64, seeded with `key`.
PYSHARD_INLINE uint64_t hash64(uint64_t key, uint64_t counter) {
  uint64_t x = key + (counter + 1) * 0x9e3779b97f4a7c15u;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

// A cheaper hash, whose multiplications every vector unit has. The constants are lowbias32's.
PYSHARD_INLINE uint32_t hash32(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// pyshard/head/ops.py says what these three compute.

struct InitCentres {
  Scalar scalar;
  int64_t count, first;
  uint64_t key;
  double deviation;
  char* out;

  WorkSize size() const { return {count, 4}; }

  // Four uniform numbers add up to a bell shape, with no function that devices round differently.
  template <class T>
  PYSHARD_INLINE void draw(int64_t i) const {
    const uint64_t bits = hash64(key, first + i);
    const uint64_t pairs = (bits & 0x0000ffff0000ffffu) + (bits >> 16 & 0x0000ffff0000ffffu);
    const int sum = static_cast<int>(static_cast<uint32_t>(pairs + (pairs >> 32))) - 2 * 0xffff;
    const auto step = static_cast<float>(deviation * (1.7320508075688772 / 0x10000));
    store(out + i * sizeof(T), convert<T>(static_cast<float>(sum) * step));
  }
};

// The classes whose marks are counted together.
constexpr int64_t kChunk = 8192;

struct MarkClasses {
  int64_t first_class, num_classes, num_labels;
  KeyPrefix prefix;
  const int64_t* draws;
  uint64_t threshold;  // The rate, times 2^53.
  const int64_t* labels;
  int64_t ignored_label;
  uint8_t* marks;
  int64_t* counts;

  PYSHARD_INLINE WorkSize size() const { return {ceil_div(num_classes, kChunk), 8 * kChunk}; }

  PYSHARD_INLINE uint64_t make_key() const { return stream_key(prefix, *draws); }

  PYSHARD_INLINE bool is_drawn(uint64_t key, int64_t i) const {
    return hash64(key, first_class + i) >> 11 < threshold;
  }

  // Whether a label is one of this rank's classes [begin, end).
  PYSHARD_INLINE bool is_among(int64_t label, int64_t begin, int64_t end) const {
    return label >= first_class + begin && label < first_class + end && label != ignored_label;
  }
};

struct ListClasses {
  int64_t num_classes, capacity;
  const uint8_t* marks;
  const int64_t* counts;
  int64_t *index, *sampled;

  PYSHARD_INLINE WorkSize size() const { return {ceil_div(num_classes, kChunk), 4 * kChunk}; }
};

}  // namespace pyshard
