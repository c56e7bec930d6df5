#pragma once

#include "sumexp/context.hpp"
#include "tensor/map_problem.hpp"

namespace sumexp {

// An array as an operand of a traversal of `shape`. Throws, calling it `name`, if it does not broadcast.
MapOperand map_operand(const View& view, const Dims& shape, const char* name);

// Brings a checked problem into canonical form and runs it.
void dispatch_map(const MapProblem& problem, Device device, const Context& context);

// Unchecked copies within one device. `source` broadcasts to `out`, and is converted.
void copy_elements(const View& source, const View& out, const Context& context);
// `value` has out's dtype and is in the host's memory. A GPU gets it as an argument of the kernel.
void fill(const View& out, void* value, const Context& context);
void fill_with_zeros(const View& out, const Context& context);
// out = multiply_or_zero(x, factor), for a factor that broadcasts, and is not rounded to x's dtype.
// In place, a 0-d factor of 1 costs almost nothing.
void scale_elements(const View& x, const View& factor, const View& out, const Context& context);
Tensor dense_copy(const View& x, const Dims& strides, DType dtype, const Context& context);

}  // namespace sumexp
