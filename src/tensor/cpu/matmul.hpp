#pragma once

#include "sumexp/context.hpp"
#include "tensor/matmul_problem.hpp"

namespace sumexp::host {

void run_matmul(const MatmulProblem& given, const Context& context);

}  // namespace sumexp::host
