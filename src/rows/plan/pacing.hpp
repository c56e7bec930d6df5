#pragma once

#include "rows/plan/tile_plan.hpp"
#include "runtime/plan/device_limits.hpp"
#include "sumexp/context.hpp"

// When and in which order a launch's tiles are read. None of this changes a result.
namespace sumexp::plan {

// Sets what suits any launch that reads places.
void pace(TilePlan& plan, const RowProblem& problem, const DeviceLimits& limits);

// Has each block of a large launch ask the L2 cache for a later block's tile. That pays where tiles are long runs, and
// nothing is read twice.
void look_ahead(TilePlan& plan, const RowProblem& problem, const DeviceLimits& limits);

// Gives the looping kernel only as many blocks as run at once.
void limit_blocks(TilePlan& plan, const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints);

}  // namespace sumexp::plan
