#pragma once

#include "core/matmul_problem.hpp"
#include "sumexp/context.hpp"

namespace sumexp::host {

void run_matmul(const MatmulProblem& given, const Context& context);

}  // namespace sumexp::host
