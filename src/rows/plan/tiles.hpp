#pragma once

#include "rows/plan/geometry.hpp"
#include "runtime/plan/device_limits.hpp"

namespace sumexp::plan {

// A launch that stages nothing.
TilePlan plan_launch(const RowProblem& problem, const Geometry& geometry, Parts parts);

// Works out one launch. Its shared memory may exceed the device's.
TilePlan plan_tiles(const RowProblem& problem, const Geometry& geometry, Parts parts, const DeviceLimits& limits);

}  // namespace sumexp::plan
