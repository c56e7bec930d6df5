#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace sumexp::plan {

// Of the least power of two that is at least `size`.
constexpr int bits_to_cover(std::int64_t size) {
  return std::bit_width(static_cast<std::uint64_t>(std::max<std::int64_t>(size, 1) - 1));
}

}  // namespace sumexp::plan
