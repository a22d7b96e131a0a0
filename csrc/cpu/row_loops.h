// Copying and converting adjacent elements. `Isa` is described in move_loops.h.
#pragma once

#include "cpu/kernels.h"

namespace pyshard::cpu {

template <class Isa, class S, class D>
PYSHARD_INLINE void move_cached(char* dst, const char* src, int64_t count) {
  if constexpr (std::is_same_v<S, D>) {
    memcpy(dst, src, count * sizeof(S));
  } else {
    const int64_t whole = count - count % Isa::kLanes;
    for (int64_t i = 0; i < whole; i += Isa::kLanes) {
      Isa::template store_floats<D>(dst + i * sizeof(D),
                                    Isa::template load_floats<S>(src + i * sizeof(S)));
    }
    for (int64_t i = whole; i < count; ++i) {
      store(dst + i * sizeof(D), convert<D>(load<S>(src + i * sizeof(S))));
    }
  }
}

// The fewest elements that fill whole lines of the target, with whole vectors.
template <class Isa, class S, class D>
constexpr int64_t kStreamStep =
    !std::is_same_v<S, D> && Isa::kLanes * sizeof(D) > kLine ? Isa::kLanes : kLine / sizeof(D);

// `dst` starts a line, and `count` is a multiple of kStreamStep.
template <class Isa, class S, class D>
PYSHARD_INLINE void move_streamed(char* dst, const char* src, int64_t count) {
  if constexpr (!Isa::kStreams) {
    move_cached<Isa, S, D>(dst, src, count);
  } else if constexpr (std::is_same_v<S, D>) {
    const int64_t bytes = count * sizeof(S);
    for (int64_t i = 0; i < bytes; i += kLine) Isa::stream_line(dst + i, src + i);
  } else {
    for (int64_t i = 0; i < count; i += Isa::kLanes) {
      Isa::template store_floats<D, true>(dst + i * sizeof(D),
                                          Isa::template load_floats<S>(src + i * sizeof(S)));
    }
  }
}

template <class Isa, class S, class D>
void move_row(char* dst, const char* src, int64_t count, bool stream) {
  constexpr int64_t kStep = kStreamStep<Isa, S, D>;
  const uintptr_t gap = -reinterpret_cast<uintptr_t>(dst) % kLine;
  if (!Isa::kStreams || !stream || gap % sizeof(D) != 0 || count < 4 * kStep) {
    return move_cached<Isa, S, D>(dst, src, count);
  }
  const int64_t begin = gap / sizeof(D), end = count - (count - begin) % kStep;
  move_cached<Isa, S, D>(dst, src, begin);
  move_streamed<Isa, S, D>(dst + begin * sizeof(D), src + begin * sizeof(S), end - begin);
  move_cached<Isa, S, D>(dst + end * sizeof(D), src + end * sizeof(S), count - end);
}

}  // namespace pyshard::cpu
