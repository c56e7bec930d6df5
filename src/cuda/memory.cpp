#include "cuda/memory.hpp"

#include "cuda/runtime.hpp"

namespace sumexp::gpu {

std::shared_ptr<void> allocate_bytes(std::size_t bytes, Device device, CUstream_st* stream) {
  const DeviceGuard guard(device);
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, bytes, stream), "allocating memory");
  return {memory, [stream](void* pointer) { cudaFreeAsync(pointer, stream); }};
}

}  // namespace sumexp::gpu
