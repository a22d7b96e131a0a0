// The ops that draw random numbers.
#pragma once

#include "core/random.h"

namespace pyshard::cpu {
namespace {

void run_range(const InitCentres op, int64_t begin, int64_t end) {
  visit_float(op.scalar, [&](auto element) {
    for (int64_t i = begin; i < end; ++i) op.draw<decltype(element)>(i);
  });
}

void run_range(const MarkClasses op, int64_t first_chunk, int64_t end_chunk) {
  const int64_t begin = first_chunk * kChunk, end = min_of(end_chunk * kChunk, op.num_classes);
  const uint64_t key = op.make_key();
  for (int64_t i = begin; i < end; ++i) op.marks[i] = op.is_drawn(key, i);
  for (int64_t i = 0; i < op.num_labels; ++i) {
    const int64_t label = op.labels[i];
    if (op.is_among(label, begin, end)) op.marks[label - op.first_class] = 1;
  }
  for (int64_t chunk = first_chunk; chunk < end_chunk; ++chunk) {
    const int64_t chunk_end = min_of((chunk + 1) * kChunk, end);
    int count = 0;
    for (int64_t i = chunk * kChunk; i < chunk_end; ++i) count += op.marks[i];
    op.counts[chunk] = count;
  }
}

void run_range(const ListClasses op, int64_t first_chunk, int64_t end_chunk) {
  int64_t slot = 0, end_slot = 0;
  for (int64_t chunk = 0; chunk < end_chunk; ++chunk) {
    if (chunk == first_chunk) slot = end_slot;
    end_slot += op.counts[chunk];
  }
  if (end_chunk == op.size().items) {
    if (op.sampled) *op.sampled = end_slot;
    for (int64_t i = end_slot; i < op.capacity; ++i) op.index[i] = op.num_classes;
  }
  end_slot = min_of(end_slot, op.capacity);
  // Every class is written, and only a marked one is kept: a branch here would be unpredictable.
  for (int64_t i = first_chunk * kChunk; slot < end_slot && i < op.num_classes; ++i) {
    op.index[slot] = i;
    slot += op.marks[i];
  }
}

}  // namespace
}  // namespace pyshard::cpu
