// The passes that draw random numbers.
#pragma once

#include "core/random.h"

namespace pyshard::cpu {
namespace {

void run_range(const DrawCentres pass, int64_t begin, int64_t end) {
  visit_float(pass.scalar, [&](auto element) {
    for (int64_t i = begin; i < end; ++i) pass.draw<decltype(element)>(i);
  });
}

void run_range(const MarkSample pass, int64_t first_chunk, int64_t end_chunk) {
  const int64_t begin = first_chunk * kChunk, end = min_of(end_chunk * kChunk, pass.num_classes);
  const uint64_t key = pass.make_key();
  for (int64_t i = begin; i < end; ++i) pass.marks[i] = pass.is_drawn(key, i);
  for (int64_t i = 0; i < pass.num_labels; ++i) {
    const int64_t label = pass.labels[i];
    if (pass.is_among(label, begin, end)) pass.marks[label - pass.first_class] = 1;
  }
  for (int64_t chunk = first_chunk; chunk < end_chunk; ++chunk) {
    const int64_t chunk_end = min_of((chunk + 1) * kChunk, end);
    int count = 0;
    for (int64_t i = chunk * kChunk; i < chunk_end; ++i) count += pass.marks[i];
    pass.counts[chunk] = count;
  }
}

void run_range(const ListSample pass, int64_t first_chunk, int64_t end_chunk) {
  int64_t slot = 0, end_slot = 0;
  for (int64_t chunk = 0; chunk < end_chunk; ++chunk) {
    if (chunk == first_chunk) slot = end_slot;
    end_slot += pass.counts[chunk];
  }
  if (end_chunk == pass.size().items) {
    if (pass.sampled) *pass.sampled = end_slot;
    for (int64_t i = end_slot; i < pass.capacity; ++i) pass.index[i] = pass.num_classes;
  }
  end_slot = min_of(end_slot, pass.capacity);
  // Every class is written, and only a marked one is kept: a branch here would be unpredictable.
  for (int64_t i = first_chunk * kChunk; slot < end_slot && i < pass.num_classes; ++i) {
    pass.index[slot] = i;
    slot += pass.marks[i];
  }
}

}  // namespace
}  // namespace pyshard::cpu
