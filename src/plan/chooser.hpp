#pragma once

#include "plan/device_limits.hpp"
#include "plan/geometry.hpp"

namespace sumexp::plan {

// The tuned part of the planner. `shrink` halves the shared memory that a tile may take so many times.
Geometry choose_geometry(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints, int shrink);

}  // namespace sumexp::plan
