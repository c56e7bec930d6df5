#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "sumexp/view.hpp"

namespace sumexp {

// Small enough that any offset in bytes, and the sum of two, fits 64 bits.
inline constexpr double kMaxElements = 0x1p58;

template <class Integer>
constexpr Integer ceil_div(Integer value, Integer divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
constexpr Integer round_up(Integer value, Integer multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Throws for a negative size, or sizes whose product overflows.
void check_shape(const Dims& shape);

// The axis counted from the front. Throws if it is out of range.
int checked_axis(std::int64_t axis, int rank);

// A bit for each of the axes, or for all if there is no list. Throws for one that is out of range or repeated.
std::uint32_t axis_bits(const std::optional<Dims>& axes, int rank);

// The dimensions in the order of the strides `like`, the innermost first.
std::array<int, kMaxRank> dense_order(const Dims& shape, const Dims& like);

// Dense strides with the dimensions in the order of `like`. Those that `like` broadcasts stay where C order has them.
Dims dense_strides(const Dims& shape, const Dims& like);

// The strides that read `view` as an array of `shape`, by NumPy's rule. Throws, naming it `role`, if there are none.
Dims broadcast_strides(const View& view, const Dims& shape, std::string_view role);

// Rewrites a traversal of `shape` by several operands into the fewest dimensions, the innermost first: drops sizes of
// 1, sorts by the strides of the first operand that tells two dimensions apart, and merges neighbours.
void sort_and_merge(Dims& shape, std::span<Dims* const> strides);

// Calls `visitor(offset)` for each element, with the first dimension moving fastest.
template <class Visitor>
void for_each_offset(const Dims& shape, const Dims& strides, Visitor&& visitor) {
  const std::int64_t count = shape.product();
  const std::int64_t run = shape.empty() ? 1 : shape[0];
  for (std::int64_t first = 0; first < count; first += run) {
    std::int64_t offset = 0;
    std::int64_t rest = first / run;
    for (int d = 1; d < shape.size(); rest /= shape[d++]) offset += rest % shape[d] * strides[d];
    for (std::int64_t i = 0; i < run; ++i) visitor(offset + i * strides[0]);
  }
}

}  // namespace sumexp
