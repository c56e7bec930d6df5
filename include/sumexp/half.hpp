#pragma once

#include <bit>
#include <cstdint>

namespace sumexp {
namespace detail {

// Rounds to odd, so that a second rounding to 16 bits gives what a single one would.
constexpr float narrow_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || value != value) return nearest;
  const bool rounded_outward = (nearest > value) == (value > 0);
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(nearest) - (rounded_outward ? 1U : 0U)) | 1U);
}

}  // namespace detail

// IEEE binary16 storage. Conversions round to nearest even.
struct Float16 {
  std::uint16_t bits;

  Float16() = default;
  constexpr explicit Float16(double value) : Float16(detail::narrow_to_odd(value)) {}
  constexpr explicit Float16(float value) : bits(0) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = word & 0x7fffffffU;
    std::uint32_t half = 0;
    if (magnitude >= 0x47800000U) {
      half = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
    } else if (magnitude < 0x38800000U) {  // subnormal: adding 0.5 rounds to a multiple of 2^-24
      half = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0xffffU;
    } else {
      half = (magnitude - 0x38000000U + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    }
    bits = static_cast<std::uint16_t>(half | ((word >> 16) & 0x8000U));
  }

  constexpr operator float() const {
    const std::uint32_t magnitude = bits & 0x7fffU;
    const float value = magnitude < 0x400U    ? static_cast<float>(magnitude) * 0x1p-24F
                        : magnitude < 0x7c00U ? std::bit_cast<float>((magnitude << 13) + 0x38000000U)
                                              : std::bit_cast<float>((magnitude << 13) | 0x7f800000U);
    return (bits & 0x8000U) != 0 ? -value : value;
  }
};

// bfloat16 storage. Conversions round to nearest even.
struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  constexpr explicit BFloat16(double value) : BFloat16(detail::narrow_to_odd(value)) {}
  constexpr explicit BFloat16(float value) : bits(0x7fc0) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    if (value == value) bits = static_cast<std::uint16_t>((word + 0x7fffU + ((word >> 16) & 1U)) >> 16);
  }

  constexpr operator float() const { return std::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16); }
};

}  // namespace sumexp
