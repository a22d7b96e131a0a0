#include "cpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

namespace pyshard::cpu {

void advise_huge_pages([[maybe_unused]] char* begin, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < 4 << 20) return;
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t skipped = -reinterpret_cast<uintptr_t>(begin) % page;
  madvise(begin + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);  // Only advice.
#endif
}

}  // namespace pyshard::cpu
