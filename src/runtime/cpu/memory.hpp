#pragma once

#include "runtime/memory.hpp"

namespace sumexp::host {

inline constexpr std::size_t kCacheLine = 64;
inline constexpr std::size_t kMostCachedBytes = 512 << 20;
inline constexpr std::size_t kMostCachedBlocks = 32;

// Most of the time to write fresh memory goes to page faults, unless the pages are huge.
void prefer_huge_pages(void* data, std::size_t bytes);

// Aligned to a cache line. Large blocks lie on huge pages, and go to a bounded cache when freed.
std::shared_ptr<void> allocate_bytes(std::size_t bytes, Device device, CUstream_st* stream);

// The calling thread's own memory, aligned to a cache line and initialized. It lasts until the thread asks again.
std::byte* thread_scratch(std::size_t bytes);

}  // namespace sumexp::host
