#include "cpu/memory.hpp"

#include <cstdlib>

#include "core/fail.hpp"
#include "core/layout.hpp"

namespace sumexp::host {

std::shared_ptr<void> allocate_bytes(std::size_t bytes, Device /*device*/, CUstream_st* /*stream*/) {
  constexpr std::size_t kCacheLine = 64;
  void* memory = std::aligned_alloc(kCacheLine, round_up(bytes + 1, kCacheLine));
  if (memory == nullptr) fail(ErrorKind::memory, "cannot allocate ", bytes, " bytes on the cpu");
  return {memory, std::free};
}

}  // namespace sumexp::host
