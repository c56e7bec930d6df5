#pragma once

#include <cstdint>

#include "sumexp/view.hpp"

// A description is a view with a layout but no memory. Checks, shape rules and plans take one in place of an array.
namespace sumexp {

inline std::uint64_t no_memory = 0;

inline View description(DType dtype, const Dims& shape, const Dims& strides, Device device) {
  return {&no_memory, dtype, shape, strides, device};
}

inline bool is_description(const View& view) { return view.data() == &no_memory; }

}  // namespace sumexp
