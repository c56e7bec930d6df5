#pragma once

#include <initializer_list>
#include <span>

#include "runtime/memory.hpp"

namespace sumexp::gpu {

// Memory that is valid in the order of `stream`. Dropping it makes no CUDA call, so it may outlive the stream. Memory
// taken during a graph capture lasts at least as long as the graph.
std::shared_ptr<void> allocate_bytes(std::size_t bytes, Device device, CUstream_st* stream);

// Calls say which arrays they touch. Memory of ours that has seen a second stream is reused only once the device has
// been idle. The device must be current.
void note_use(std::span<const void* const> pointers, CUstream_st* stream);
inline void note_use(std::initializer_list<const void*> pointers, CUstream_st* stream) {
  note_use(std::span(pointers.begin(), pointers.size()), stream);
}

// Waits for each device that has unused memory of ours, and returns that memory to the driver.
void release_unused_memory();

// Memory for the kernels that a call queues while it holds this.
inline Tensor scratch(std::int64_t count, DType dtype, Device device, const Context& context) {
  return allocate_with(allocate_bytes, {count}, {1}, dtype, device, context);
}

}  // namespace sumexp::gpu
