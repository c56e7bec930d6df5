#pragma once

#include <cstddef>
#include <cstdint>

namespace sumexp::gpu {

// The block's dynamic shared memory, by byte offset.
template <class T>
__device__ __forceinline__ T* shared_at(int offset) {
  extern __shared__ __align__(128) std::byte shared_memory[];
  return reinterpret_cast<T*>(shared_memory + offset);
}

// As PTX instructions take it.
__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

template <class T>
__device__ __forceinline__ T* from_shared_address(unsigned address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

template <class T>
__device__ __forceinline__ T* as_global(std::byte* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return reinterpret_cast<T*>(pointer);
}

// Calls `visitor(T{})` with the unsigned type of so many bytes.
template <class Visitor>
__device__ __forceinline__ void visit_word(int bytes, Visitor&& visitor) {
  if (bytes == 1) return visitor(std::uint8_t{});
  if (bytes == 2) return visitor(std::uint16_t{});
  if (bytes == 4) return visitor(std::uint32_t{});
  visitor(std::uint64_t{});
}

}  // namespace sumexp::gpu
