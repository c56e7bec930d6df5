#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "sumexp/sumexp.hpp"

// Memory on any device, without the library's help.
namespace sumexp::test {

using Bytes = std::vector<std::byte>;

// NaN in every floating dtype.
inline constexpr std::byte kPoison{0xff};

// Aligned to 256 bytes, and not initialized.
std::shared_ptr<std::byte> allocate_on(Device device, std::size_t bytes);
void upload(void* destination, Device device, const void* source, std::size_t bytes);
// Waits for the device, and throws if one of its kernels failed.
Bytes download(const void* source, Device device, std::size_t bytes);
void fill_bytes(void* destination, Device device, std::byte value, std::size_t bytes);

// Hands out poisoned results and scratch, each between guard bytes.
class GuardedAllocator : public Allocator {
 public:
  Tensor allocate(const Dims& shape, const Dims& strides, DType dtype, Device device) override;
  [[nodiscard]] bool guards_intact() const;

 private:
  struct Block {
    std::shared_ptr<std::byte> memory;
    std::size_t bytes;
    Device device;
  };
  std::vector<Block> blocks_;
};

}  // namespace sumexp::test
