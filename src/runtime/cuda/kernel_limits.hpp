#pragma once

#include "runtime/cuda/runtime.hpp"

namespace sumexp::gpu {

// Allows a kernel all of a block's shared memory, and clusters of 16, in the current context.
inline void raise_limits(const void* kernel, int shared_bytes_per_block) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const int dynamic_bytes = shared_bytes_per_block - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes),
        "raising a kernel's shared memory");
  if (attributes.ptxVersion >= 90) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "allowing large clusters");
  }
}

}  // namespace sumexp::gpu
