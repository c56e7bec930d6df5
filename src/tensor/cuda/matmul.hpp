#pragma once

#include "sumexp/context.hpp"
#include "tensor/matmul_problem.hpp"

namespace sumexp::gpu {

void run_matmul(const MatmulProblem& problem, Device device, const Context& context);

}  // namespace sumexp::gpu
