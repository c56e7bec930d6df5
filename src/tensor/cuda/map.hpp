#pragma once

#include "tensor/map_problem.hpp"

namespace sumexp::gpu {

void run_map(const MapProblem& problem, Device device, const Context& context);

}  // namespace sumexp::gpu
