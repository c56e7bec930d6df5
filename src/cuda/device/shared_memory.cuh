#pragma once

#include <cstddef>

namespace sumexp::gpu {

// The block's dynamic shared memory, by byte offset.
template <class T>
__device__ __forceinline__ T* shared_at(int offset) {
  extern __shared__ __align__(128) std::byte shared_memory[];
  return reinterpret_cast<T*>(shared_memory + offset);
}

}  // namespace sumexp::gpu
