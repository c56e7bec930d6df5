#pragma once

#include <optional>

#include "sumexp/dtype.hpp"

namespace sumexp::gpu {

// The tile kernel for an operation. `storage` is the one dtype of all its arrays of places, if they have one and no
// score option is set.
template <class Op>
const void* tile_kernel_for(DType accumulator, std::optional<DType> storage);

}  // namespace sumexp::gpu
