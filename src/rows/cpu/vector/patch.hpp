#pragma once

#include <cstdint>

#include "rows/problem.hpp"
#include "runtime/cpu/vector/transpose.hpp"

// Moves any two-dimensional part of an array to and from a Plane of the accumulator's type.
namespace sumexp::host::SUMEXP_TARGET {

// `lines` lines of `count` elements. Strides count elements.
struct Patch {
  void* data;
  DType dtype;
  int lines;
  int count;
  std::int64_t line_stride;
  std::int64_t step;
  bool is_mask = false;  // of any dtype; loads as 1 where it is not zero
};

inline Patch transposed(const Patch& patch) {
  return {patch.data, patch.dtype, patch.count, patch.lines, patch.step, patch.line_stride, patch.is_mask};
}

// `spare` holds lines * count elements. It is touched only for a patch that both converts and transposes.
template <class T>
void load_patch(const Patch& patch, Plane<T> to, T* spare);
template <class T>
void store_patch(Plane<const T> from, const Patch& patch, T* spare);

}  // namespace sumexp::host::SUMEXP_TARGET
