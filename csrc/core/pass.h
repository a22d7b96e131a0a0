// Every native pass but the move. Each is a plain struct of its arguments, with a `size()`.
//
// To add one, describe it in pyshard/head/passes.py and list it here. Give it a `run_range` in
// cpu/, a `launch` in cuda/, a reader in bindings/, and a twin in pyshard/training/plain/.
#pragma once

#include <variant>

#include "core/head.h"
#include "core/loss.h"
#include "core/random.h"
#include "core/update.h"

namespace pyshard {

using Pass = std::variant<DrawCentres, MarkSample, ListSample, PrepareSamples, GatherCentres,
                          Exponentiate, CombineRanks, CrossEntropy, NextTile, ProjectCentres,
                          AddOwnGradient, ProjectEmbeddings, ExpandGradient, KeepNearest,
                          FlagNonFinite, PrepareUpdate, Update>;

}  // namespace pyshard
