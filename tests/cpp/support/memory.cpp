#include "support/memory.hpp"

#include <algorithm>
#include <new>
#include <stdexcept>

#if SUMEXP_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

namespace sumexp::test {
namespace {

constexpr std::size_t kGuardBytes = 256;
constexpr std::align_val_t kAlignment{256};

#if SUMEXP_HAS_CUDA
void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}
#endif

// Waits before and after, so that a test may use any stream.
void copy(void* destination, const void* source, std::size_t bytes, [[maybe_unused]] Device device) {
#if SUMEXP_HAS_CUDA
  if (device.is_cuda()) {
    check(cudaDeviceSynchronize());
    if (bytes > 0) check(cudaMemcpy(destination, source, bytes, cudaMemcpyDefault));
    return check(cudaDeviceSynchronize());
  }
#endif
  std::copy_n(static_cast<const std::byte*>(source), bytes, static_cast<std::byte*>(destination));
}

}  // namespace

std::shared_ptr<std::byte> allocate_on([[maybe_unused]] Device device, std::size_t bytes) {
#if SUMEXP_HAS_CUDA
  if (device.is_cuda()) {
    void* memory = nullptr;
    check(cudaSetDevice(device.index));
    check(cudaMalloc(&memory, std::max<std::size_t>(bytes, 1)));
    return {static_cast<std::byte*>(memory), cudaFree};
  }
#endif
  return {static_cast<std::byte*>(operator new(bytes, kAlignment)),
          [](std::byte* memory) { operator delete(memory, kAlignment); }};
}

void upload(void* destination, Device device, const void* source, std::size_t bytes) {
  copy(destination, source, bytes, device);
}

Bytes download(const void* source, Device device, std::size_t bytes) {
  Bytes result(bytes);
  copy(result.data(), source, bytes, device);
  return result;
}

void fill_bytes(void* destination, [[maybe_unused]] Device device, std::byte value, std::size_t bytes) {
#if SUMEXP_HAS_CUDA
  if (device.is_cuda()) {
    check(cudaMemset(destination, static_cast<int>(value), bytes));
    return check(cudaDeviceSynchronize());
  }
#endif
  std::fill_n(static_cast<std::byte*>(destination), bytes, value);
}

Tensor GuardedAllocator::allocate(const Dims& shape, const Dims& strides, DType dtype, Device device) {
  const std::size_t bytes = shape.product() * size_of(dtype);
  std::shared_ptr<std::byte> memory = allocate_on(device, bytes + 2 * kGuardBytes);
  fill_bytes(memory.get(), device, kPoison, bytes + 2 * kGuardBytes);
  blocks_.push_back({memory, bytes, device});
  return {View(memory.get() + kGuardBytes, dtype, shape, strides, device), memory};
}

bool GuardedAllocator::guards_intact() const {
  const Bytes guard(kGuardBytes, kPoison);
  return std::all_of(blocks_.begin(), blocks_.end(), [&](const Block& block) {
    return download(block.memory.get(), block.device, kGuardBytes) == guard &&
           download(block.memory.get() + kGuardBytes + block.bytes, block.device, kGuardBytes) == guard;
  });
}

}  // namespace sumexp::test
