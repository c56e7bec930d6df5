#pragma once

#include "rows/plan/geometry.hpp"
#include "runtime/plan/device_limits.hpp"

namespace sumexp::plan {

// A launch that stages nothing.
TilePlan plan_launch(const RowProblem& problem, const Geometry& geometry, Parts parts);

// Lays the problem's operands out in shared memory from `plan.shared_bytes` on, and says how each is copied.
// May also interleave the plan's rows.
void plan_staging(TilePlan& plan, const RowProblem& problem, const Geometry& geometry, const DeviceLimits& limits);

// Works out one launch. Its shared memory may exceed the device's.
TilePlan plan_tiles(const RowProblem& problem, const Geometry& geometry, Parts parts, const DeviceLimits& limits);

}  // namespace sumexp::plan
