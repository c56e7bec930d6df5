#pragma once

#include <cstdint>

#include "sumexp/dims.hpp"

namespace sumexp {

// Calls `visitor(index)` for the positions from `begin` up to `end` within `shape`, the first dimension moving fastest.
template <class Visitor>
void for_each_index(const Dims& shape, std::int64_t begin, std::int64_t end, Visitor&& visitor) {
  Dims index = Dims::filled(shape.size(), 0);
  std::int64_t rest = begin;
  for (int d = 0; rest > 0; rest /= shape[d++]) index[d] = rest % shape[d];
  for (std::int64_t position = begin; position < end; ++position) {
    visitor(index);
    for (int d = 0; d < shape.size() && ++index[d] == shape[d]; ++d) index[d] = 0;
  }
}

// Over the dimensions from `first` on.
inline std::int64_t offset_of(const Dims& index, const Dims& strides, int first = 0) {
  std::int64_t offset = 0;
  for (int d = first; d < index.size(); ++d) offset += index[d] * strides[d];
  return offset;
}

}  // namespace sumexp
