// The list of the head's native ops. Each is a struct of its arguments, with a `size()`.
//
// To add an op, describe it in pyshard/head/ops.py and list it here. Give it a `run_range` in cpu/,
// a `launch` in cuda/, a reader in bindings/, and a reference in pyshard/training/reference/.
#pragma once

#include <variant>

#include "core/hard_negatives.h"
#include "core/head.h"
#include "core/loss.h"
#include "core/random.h"
#include "core/update.h"

namespace pyshard {

using Op = std::variant<InitCentres, MarkClasses, ListClasses, PrepareBatch, PrepareReweighting,
                        GatherCentres, Exponentiate, CombineRanks, CrossEntropy, TileBackward,
                        CentresBackward, AddPositiveGradient, EmbeddingsBackward, ExpandGradient,
                        UpdateTopK, FlagNonFinite, PrepareUpdate, Update>;

}  // namespace pyshard
