// Scattered file access. A range of classes in a [D, n] file is D separate spans, too many to loop
// over in Python. Files are never mapped: truncation or a full disk would then raise SIGBUS.
#pragma once

#include <cstdint>

namespace pyshard::cpu {

// `count` spans of `length` bytes. Span i is at offsets[i] in the file, and at i * length in
// memory.
struct Spans {
  const int64_t* offsets;
  int64_t count;
  int64_t length;
};

// Returns false if the file ends too soon. Both throw std::system_error.
bool read_spans(int fd, Spans spans, char* buffer);
void write_spans(int fd, Spans spans, const char* buffer);

// Starts writing a range to the disk without waiting, so that the final fsync has little left.
void start_writeback(int fd, int64_t offset, int64_t length);

}  // namespace pyshard::cpu
