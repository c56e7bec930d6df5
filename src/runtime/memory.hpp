#pragma once

#include <cstddef>
#include <memory>

#include "sumexp/context.hpp"

namespace sumexp {

// A back end's own source of memory.
using AllocateBytes = std::shared_ptr<void> (*)(std::size_t bytes, Device device, CUstream_st* stream);

// A tensor with dense `strides`, from the context's allocator if it has one.
inline Tensor allocate_with(AllocateBytes allocate_bytes, const Dims& shape, const Dims& strides, DType dtype,
                            Device device, const Context& context) {
  if (context.allocator != nullptr) return context.allocator->allocate(shape, strides, dtype, device);
  std::shared_ptr<void> memory = allocate_bytes(shape.product() * size_of(dtype), device, context.stream);
  const View view(memory.get(), dtype, shape, strides, device);
  return {view, std::move(memory)};
}

}  // namespace sumexp
