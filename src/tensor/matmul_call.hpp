#pragma once

#include "sumexp/context.hpp"
#include "tensor/matmul_problem.hpp"

namespace sumexp {

// The product of checked operands of two or more dimensions, whose batches broadcast to out's. They are converted to
// the dtype that they promote to, which is out's, or a half for an `out` of float32.
void multiply_matrices(const View& a, const View& b, const View& out, const Context& context,
                       const Epilogue& epilogue = {});

}  // namespace sumexp
