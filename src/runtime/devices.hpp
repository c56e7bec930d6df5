#pragma once

#include "sumexp/context.hpp"

namespace sumexp {

// Calls into gpu:: stand behind `if constexpr (kHasCuda)`, so that a build without CUDA links.
inline constexpr bool kHasCuda = SUMEXP_HAS_CUDA;

// Throws for a GPU that cannot be used, with the cause.
void check_available(Device device);

// `strides` are dense, in any order.
Tensor allocate(const Dims& shape, const Dims& strides, DType dtype, Device device, const Context& context);

}  // namespace sumexp
