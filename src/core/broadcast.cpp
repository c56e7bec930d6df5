#include "core/broadcast.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace sumexp {

Dims broadcast_shapes(const Dims& a, const Dims& b, int ignored) {
  const int rank = std::max(a.size(), b.size());
  Dims shape = Dims::filled(rank - ignored, 1);
  for (const Dims* operand : {&a, &b}) {
    for (int d = 0; d < operand->size() - ignored; ++d) {
      std::int64_t& size = shape[d + rank - operand->size()];
      if ((*operand)[d] == 1) continue;
      if (size != 1 && size != (*operand)[d]) fail(ErrorKind::value, "shapes ", a, " and ", b, " do not broadcast");
      size = (*operand)[d];
    }
  }
  return shape;
}

View without_repeats(const View& view, int dimensions) {
  Dims shape = view.shape();
  for (int d = 0; d < dimensions; ++d) {
    if (view.strides()[d] == 0) shape[d] = std::min<std::int64_t>(shape[d], 1);
  }
  return view.restrided(shape, view.strides());
}

}  // namespace sumexp
