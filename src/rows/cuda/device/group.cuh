#pragma once

#include <cstdint>
#include <type_traits>

#include "core/convert.hpp"
#include "rows/plan/tile_plan.hpp"

namespace sumexp::gpu {

// Adjacent elements that move in one access.
template <class Stored>
struct alignas(plan::kGroup * sizeof(Stored) < plan::kPacketBytes ? plan::kGroup * sizeof(Stored) : plan::kPacketBytes)
    Group {
  Stored values[plan::kGroup];

  __device__ __forceinline__ Stored operator[](int i) const { return values[i]; }

  template <class T>
  __device__ __forceinline__ static Group from(const T* source) {
    Group group;
    for (int i = 0; i < plan::kGroup; ++i) group.values[i] = convert<Stored>(source[i]);
    return group;
  }
};

// Halves stay in pairs, which convert in fewer instructions than single ones.
template <class Stored>
  requires kIsHalf<Stored>
struct alignas(plan::kGroup * sizeof(Stored)) Group<Stored> {
  using Pair = std::conditional_t<std::is_same_v<Stored, Float16>, __half2, __nv_bfloat162>;
  std::uint32_t pairs[plan::kGroup / 2];

  __device__ __forceinline__ float operator[](int i) const {
    const std::uint32_t bits = pairs[i / 2];
    if constexpr (std::is_same_v<Stored, BFloat16>)
      return __uint_as_float(i % 2 == 0 ? bits << 16 : bits & 0xffff0000U);
    const auto& pair = reinterpret_cast<const __half2&>(bits);
    return i % 2 == 0 ? __low2float(pair) : __high2float(pair);
  }

  template <class T>
  __device__ __forceinline__ static Group from(const T* source) {
    Group group;
    for (int i = 0; i < plan::kGroup; i += 2) {
      Pair pair;
      if constexpr (std::is_same_v<T, double>) {
        pair = Pair(source[i], source[i + 1]);
      } else if constexpr (std::is_same_v<Stored, Float16>) {
        pair = __floats2half2_rn(source[i], source[i + 1]);
      } else {
        pair = __floats2bfloat162_rn(source[i], source[i + 1]);
      }
      group.pairs[i / 2] = reinterpret_cast<const std::uint32_t&>(pair);
    }
    return group;
  }
};

}  // namespace sumexp::gpu
