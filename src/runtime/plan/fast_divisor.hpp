#pragma once

#include <bit>
#include <cstdint>

#include "core/portable.hpp"

namespace sumexp::plan {

// Division of numbers below 2^31 by a multiplication and a shift.
class FastDivisor {
 public:
  FastDivisor() = default;
  explicit FastDivisor(std::int64_t divisor)
      : divisor_(static_cast<int>(divisor)), shift_(std::bit_width(static_cast<std::uint32_t>(divisor - 1))) {
    const std::int64_t excess = (std::int64_t{1} << shift_) - divisor;
    if (excess != 0) multiplier_ = static_cast<std::uint32_t>((excess << 32) / divisor + 1);
  }

  struct Result {
    int quotient;
    int remainder;
  };

  [[nodiscard]] SUMEXP_INLINE int divisor() const { return divisor_; }
  [[nodiscard]] SUMEXP_INLINE Result divide(int number) const {
    const auto value = static_cast<std::uint32_t>(number);
    const auto high = static_cast<std::uint32_t>(static_cast<std::uint64_t>(value) * multiplier_ >> 32);
    const int quotient = static_cast<int>((high + value) >> shift_);
    return {quotient, number - quotient * divisor_};
  }

 private:
  int divisor_ = 1;
  int shift_ = 0;
  std::uint32_t multiplier_ = 0;
};

}  // namespace sumexp::plan
