#pragma once

#include <cstdint>

#include "core/layout.hpp"
#include "runtime/cpu/memory.hpp"

namespace sumexp::host::SUMEXP_TARGET {

// Elements that fill an odd number of cache lines, so that arrays of this length fall into different sets of a cache.
template <class T>
constexpr std::int64_t padded(std::int64_t count) {
  constexpr std::int64_t kLine = kCacheLine / sizeof(T);
  return (ceil_div(count, kLine) | 1) * kLine;
}

// Hands out arrays from the thread's scratch memory.
class Arena {
 public:
  // Calls `cut(arena)` twice: to learn the size, and to hand out the memory.
  template <class Cut>
  static void lay_out(Cut cut) {
    Arena arena;
    cut(arena);
    arena.memory_ = thread_scratch(arena.used_);
    arena.used_ = 0;
    cut(arena);
  }

  template <class T>
  T* take(std::int64_t count) {
    T* array = memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + used_);
    used_ += round_up(count * sizeof(T), kCacheLine);
    return array;
  }

 private:
  std::byte* memory_ = nullptr;
  std::size_t used_ = 0;
};

}  // namespace sumexp::host::SUMEXP_TARGET
