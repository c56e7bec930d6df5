#pragma once

#include "sumexp/view.hpp"

namespace sumexp {

// An array without its layout.
struct Buffer {
  void* data = nullptr;
  DType dtype = DType::float32;

  constexpr explicit operator bool() const { return data != nullptr; }
  bool operator==(const Buffer&) const = default;
};

inline Buffer buffer_of(const View& view) { return {view.data(), view.dtype()}; }

// What holds the values of both dtypes while they are computed with.
inline DType accumulator_for(DType a, DType b = DType::float32) {
  const auto is_wide = [](DType dtype) { return size_of(dtype) >= 4 && dtype != DType::float32; };
  return is_wide(a) || is_wide(b) ? DType::float64 : DType::float32;
}

}  // namespace sumexp
