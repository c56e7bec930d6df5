#pragma once

#include <optional>

#include "plan/device_limits.hpp"
#include "plan/geometry.hpp"

namespace sumexp::plan {

// Tiles for the grid strategy, which keeps rows in the shared memory of the whole GPU; none if they do not fit.
std::optional<Geometry> grid_geometry(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints);

// A grid starts only once all its blocks have room. It leaves some multiprocessors to other streams' kernels, since one
// of those, such as a receive from another GPU, may be waiting for its result.
int grid_multiprocessors(const DeviceLimits& limits);

// Whether the resident kernel can take the problem.
bool can_be_resident(const RowProblem& problem);

}  // namespace sumexp::plan
