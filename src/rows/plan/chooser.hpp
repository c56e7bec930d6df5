#pragma once

#include "rows/plan/geometry.hpp"
#include "runtime/plan/device_limits.hpp"

namespace sumexp::plan {

// The tuned part of the planner. `shrink` halves the shared memory that a tile may take so many times.
Geometry choose_geometry(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints, int shrink);

}  // namespace sumexp::plan
