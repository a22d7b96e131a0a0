// Every native pass but the move. Each is a plain struct of its arguments, with a `size()`.
//
// To add one, list it here, and give it a `run_range` in cpu/, a `launch` in cuda/, a binding, and
// a twin in pyshard/training/plain.py.
#pragma once

#include <variant>

#include "core/random.h"
#include "core/update.h"

namespace pyshard {

using Pass = std::variant<Draw, Update>;

}  // namespace pyshard
