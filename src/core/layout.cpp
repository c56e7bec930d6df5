#include "core/layout.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/fail.hpp"

namespace sumexp {

void check_shape(const Dims& shape) {
  double count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0) fail(ErrorKind::value, "shape ", shape, " has a negative size");
    count *= static_cast<double>(std::max<std::int64_t>(size, 1));
  }
  if (count > kMaxElements) fail(ErrorKind::value, "the sizes of shape ", shape, " overflow");
}

int checked_axis(std::int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) {
    throw Error(ErrorKind::index, text_of("axis ", axis, " is out of range for ", rank, " dimensions"), true);
  }
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::uint32_t axis_bits(const std::optional<Dims>& axes, int rank) {
  const std::uint32_t all = (1U << rank) - 1;
  if (!axes) return all;
  std::uint32_t bits = 0;
  for (const std::int64_t axis : *axes) {
    // A 0-d array is a row of one place.
    const std::uint32_t bit = rank == 0 && (axis == 0 || axis == -1) ? 1U : 1U << checked_axis(axis, rank);
    if ((bits & bit) != 0) fail(ErrorKind::value, "axis ", axis, " is repeated in ", *axes);
    bits |= bit;
  }
  return bits & all;
}

std::array<int, kMaxRank> dense_order(const Dims& shape, const Dims& like) {
  const int rank = shape.size();
  std::array<int, kMaxRank> order{};
  for (int i = 0; i < rank; ++i) order[i] = rank - 1 - i;
  const auto is_ordered = [&](int d) { return like[d] != 0 && shape[d] > 1; };
  for (int i = 0; i < rank; ++i) {
    for (int j = i + 1; j < rank && is_ordered(order[i]); ++j) {
      if (is_ordered(order[j]) && std::abs(like[order[j]]) < std::abs(like[order[i]])) std::swap(order[i], order[j]);
    }
  }
  return order;
}

Dims dense_strides(const Dims& shape, const Dims& like) {
  check_shape(shape);
  const std::array<int, kMaxRank> order = dense_order(shape, like);
  Dims strides = shape;
  std::int64_t stride = 1;
  for (int i = 0; i < shape.size(); ++i) {
    strides[order[i]] = stride;
    stride *= std::max<std::int64_t>(shape[order[i]], 1);
  }
  return strides;
}

Dims broadcast_strides(const View& view, const Dims& shape, std::string_view role) {
  const int added = shape.size() - view.rank();
  Dims strides = Dims::filled(shape.size(), 0);
  for (int d = 0; d < view.rank(); ++d) {
    if (added < 0 || (view.shape()[d] != 1 && view.shape()[d] != shape[added + d])) {
      fail(ErrorKind::value, role, " of shape ", view.shape(), " does not broadcast to ", shape);
    }
    if (view.shape()[d] != 1) strides[added + d] = view.strides()[d];
  }
  return strides;
}

void sort_and_merge(Dims& shape, std::span<Dims* const> strides) {
  const auto erase = [&](int d) {
    shape.erase(d);
    for (Dims* operand : strides) operand->erase(d);
  };
  const auto lies_inside = [&](int a, int b) {
    for (const Dims* operand : strides) {
      const std::int64_t first = std::abs((*operand)[a]);
      const std::int64_t second = std::abs((*operand)[b]);
      if (first != 0 && second != 0 && first != second) return first < second;
    }
    return false;
  };

  for (int d = shape.size() - 1; d >= 0; --d) {
    if (shape[d] == 1) erase(d);
  }
  std::reverse(shape.begin(), shape.end());
  for (Dims* operand : strides) std::reverse(operand->begin(), operand->end());
  for (int next = 1; next < shape.size(); ++next) {
    for (int d = next; d > 0 && lies_inside(d, d - 1); --d) {
      std::swap(shape[d], shape[d - 1]);
      for (Dims* operand : strides) std::swap((*operand)[d], (*operand)[d - 1]);
    }
  }
  for (int d = shape.size() - 1; d > 0; --d) {
    const auto continues = [&](const Dims* operand) { return (*operand)[d] == (*operand)[d - 1] * shape[d - 1]; };
    if (std::all_of(strides.begin(), strides.end(), continues)) {
      shape[d - 1] *= shape[d];
      erase(d);
    }
  }
}

}  // namespace sumexp
