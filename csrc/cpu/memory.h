#pragma once

#include <cstdint>

namespace pyshard::cpu {

// Asks for huge pages behind memory that has not been touched yet. With 4 KiB pages, faulting in a
// large result takes several times longer than copying it.
void advise_huge_pages(char* begin, int64_t bytes);

}  // namespace pyshard::cpu
