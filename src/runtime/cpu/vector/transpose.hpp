#pragma once

#include <cstdint>

#include "runtime/cpu/vector/vector.hpp"

namespace sumexp::host::SUMEXP_TARGET {

// A matrix whose lines are contiguous and `pitch` elements apart.
template <class T>
struct Plane {
  T* data = nullptr;
  std::int64_t pitch = 0;

  [[nodiscard]] SUMEXP_INLINE T* line(std::int64_t index) const { return data + index * pitch; }
  SUMEXP_INLINE explicit operator bool() const { return data != nullptr; }
  SUMEXP_INLINE operator Plane<const T>() const { return {data, pitch}; }  // NOLINT(google-explicit-constructor)
};

// Lines of up to this many elements, with no gaps between them, may be transposed in registers.
inline constexpr int kLongestShortLine = 24;

// to.line(j)[i] = from.line(i)[j], for `lines` values of i and `count` of j. For one type of each size.
template <class T>
void transpose(Plane<const T> from, int lines, int count, Plane<T> to);

}  // namespace sumexp::host::SUMEXP_TARGET
