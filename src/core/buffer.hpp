#pragma once

#include "sumexp/dtype.hpp"

namespace sumexp {

// An array without its layout.
struct Buffer {
  void* data = nullptr;
  DType dtype = DType::float32;

  constexpr explicit operator bool() const { return data != nullptr; }
  bool operator==(const Buffer&) const = default;
};

}  // namespace sumexp
