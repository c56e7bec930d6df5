#pragma once

#include <cstdint>

#include "rows/plan/geometry.hpp"
#include "runtime/plan/device_limits.hpp"

// The tuned part of the planner: first the kernel, then how many places a thread takes, then the rest.
namespace sumexp::plan {

// Never the looping kernel, which stands in for `lanes` once the strategy is known.
KernelKind choose_kernel(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints);

// Whether a few blocks should take the tiles in turn.
bool loops_over_tiles(const RowProblem& problem, const PlanHints& hints);

// Whether it is KL with a gradient over halves, which needs few threads with large shares.
bool is_heavy_divergence(const RowProblem& problem);

std::int64_t choose_share(const RowProblem& problem, KernelKind kernel, const DeviceLimits& limits,
                          const PlanHints& hints);

// `shrink` halves the shared memory that a tile may take so many times.
Geometry choose_geometry(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints, int shrink);

}  // namespace sumexp::plan
