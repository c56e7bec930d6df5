#pragma once

#include "tensor/map_problem.hpp"

namespace sumexp::host {

void run_map(const MapProblem& given, const Context& context);

}  // namespace sumexp::host
