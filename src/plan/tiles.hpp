#pragma once

#include "plan/device_limits.hpp"
#include "plan/geometry.hpp"

namespace sumexp::plan {

// A launch that stages nothing.
TilePlan plan_grid(const RowProblem& problem, const Geometry& geometry, Parts parts);

// Works out one launch. Its shared memory may exceed the device's.
TilePlan plan_tiles(const RowProblem& problem, const Geometry& geometry, Parts parts, const DeviceLimits& limits);

// Has each block prefetch a later one's tile. That pays where tiles are long runs, and nothing is read twice.
void look_ahead(TilePlan& plan, const RowProblem& problem, const DeviceLimits& limits);

}  // namespace sumexp::plan
