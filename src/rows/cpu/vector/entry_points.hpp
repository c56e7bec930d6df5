#pragma once

#include "rows/cpu/tiling.hpp"
#include "runtime/cpu/targets.hpp"
#include "sumexp/context.hpp"
#include "sumexp/selection.hpp"

namespace sumexp::host {

// clang-format off
SUMEXP_DECLARE_FOR_TARGETS(
    VectorUnit vector_unit();
    void run_tiles(const RowProblem& problem, const Tiling& tiling);
    void select_along(const RowProblem& problem, const Tiling& tiling, const Selection& selection);
    void select_across(const RowProblem& problem, const Tiling& tiling, const Selection& selection);)
// clang-format on

}  // namespace sumexp::host
