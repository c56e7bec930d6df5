#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "runtime/plan/device_limits.hpp"

namespace sumexp::gpu {

using plan::kPacketBytes;

// What values of T are added and multiplied in.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Adjacent, aligned elements that one instruction moves.
template <class T, int N>
struct Packet {
  static constexpr int kBytes = sizeof(T) * N;
  using Word = std::conditional_t<
      kBytes == 16, uint4,
      std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, std::uint32_t, std::uint16_t>>>;

  T values[N];

  __device__ __forceinline__ static Packet load(const T* from) {
    const Word word = *reinterpret_cast<const Word*>(from);
    Packet packet;
    memcpy(&packet, &word, kBytes);
    return packet;
  }

  __device__ __forceinline__ void store(T* to) const {
    Word word;
    memcpy(&word, this, kBytes);
    *reinterpret_cast<Word*>(to) = word;
  }
};

}  // namespace sumexp::gpu
