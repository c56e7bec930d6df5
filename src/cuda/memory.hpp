#pragma once

#include "core/memory.hpp"

namespace sumexp::gpu {

std::shared_ptr<void> allocate_bytes(std::size_t bytes, Device device, CUstream_st* stream);

// Memory for the kernels that a call queues while it holds this.
inline Tensor scratch(std::int64_t count, DType dtype, Device device, const Context& context) {
  return allocate_with(allocate_bytes, {count}, {1}, dtype, device, context);
}

}  // namespace sumexp::gpu
