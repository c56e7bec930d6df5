#pragma once

#include "sumexp/context.hpp"
#include "tensor/matmul_problem.hpp"

namespace sumexp::gpu {

void run_matmul(const MatmulProblem& problem, Device device, const Context& context);

// The next two need the device to be current. The first takes any problem.
void multiply_with_cublas(const MatmulProblem& given, Device device, const Context& context);
// Writes the address of each matrix of a, then those of b, then those of the result.
void list_addresses(const MatmulProblem& problem, void** addresses, Device device, const Context& context);

}  // namespace sumexp::gpu
