// The passes that draw random numbers.
#pragma once

#include "core/random.h"

namespace pyshard::cpu {
namespace {

void run_range(const Draw draw, int64_t begin, int64_t end) {
  visit_draw(draw, [&](auto element) {
    for (int64_t i = begin; i < end; ++i) draw_element<decltype(element)>(draw, i);
  });
}

}  // namespace
}  // namespace pyshard::cpu
