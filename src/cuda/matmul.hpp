#pragma once

#include "core/matmul_problem.hpp"
#include "sumexp/context.hpp"

namespace sumexp::gpu {

void run_matmul(const MatmulProblem& problem, Device device, const Context& context);

}  // namespace sumexp::gpu
