#pragma once

#include "cuda/instances/tile_kernels.hpp"
#include "cuda/strategies/tile_kernel.cuh"
#include "ops/row_ops.hpp"

// The closed list of tile kernels. The build instantiates it for each operation in a source file of its own.
namespace sumexp::gpu {

template <class Op, class T, class Storage>
const void* address_of_kernel() {
  return reinterpret_cast<const void*>(tile_kernel<Variant<Op, T, Storage>>);
}

template <class Op>
const void* tile_kernel_for(DType accumulator, std::optional<DType> storage) {
  if (accumulator == DType::float64) return address_of_kernel<Op, double, General>();
  // Its operands are optional, which only the general kernel allows for.
  if constexpr (!std::is_same_v<Op, ops::SoftCrossEntropy>) {
    if (storage == DType::float32) return address_of_kernel<Op, float, float>();
    if (storage == DType::float16) return address_of_kernel<Op, float, Float16>();
    if (storage == DType::bfloat16) return address_of_kernel<Op, float, BFloat16>();
  }
  return address_of_kernel<Op, float, General>();
}

}  // namespace sumexp::gpu
