#include "cpu/file_io.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace pyshard::cpu {
namespace {

template <class Call, class Byte>
bool transfer(Call call, int fd, Spans spans, Byte* buffer) {
  for (int64_t i = 0; i < spans.count;) {
    int64_t offset = spans.offsets[i], left = 0;
    do {  // Neighbouring spans share a system call.
      left += spans.length;
    } while (++i < spans.count && spans.offsets[i] == offset + left);
    while (left > 0) {
      const ssize_t done = call(fd, buffer, left, offset);
      if (done == 0) return false;
      if (done < 0) {
        if (errno == EINTR) continue;
        throw std::system_error(errno, std::generic_category());
      }
      buffer += done;
      offset += done;
      left -= done;
    }
  }
  return true;
}

}  // namespace

bool read_spans(int fd, Spans spans, char* buffer) { return transfer(pread, fd, spans, buffer); }

void write_spans(int fd, Spans spans, const char* buffer) {
  if (!transfer(pwrite, fd, spans, buffer)) throw std::system_error(EIO, std::generic_category());
}

void start_writeback([[maybe_unused]] int fd, [[maybe_unused]] int64_t offset,
                     [[maybe_unused]] int64_t length) {
#ifdef __linux__
  sync_file_range(fd, offset, length, SYNC_FILE_RANGE_WRITE);  // fsync reports any failure.
#endif
}

}  // namespace pyshard::cpu
