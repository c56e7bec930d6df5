#pragma once

#include "sumexp/context.hpp"
#include "tensor/matmul_problem.hpp"

// The device must be current.
namespace sumexp::gpu {

// Runs any problem on cuBLAS.
void multiply_with_library(const MatmulProblem& given, Device device, const Context& context);

// Writes the address of each matrix of a, then those of b, then those of the result.
void list_addresses(const MatmulProblem& problem, void** addresses, Device device, const Context& context);

}  // namespace sumexp::gpu
