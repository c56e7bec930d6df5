#include "table/shape_rule.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/layout.hpp"
#include "runtime/devices.hpp"

namespace sumexp::table {

ShapeRule& ShapeRule::add(const Dimension& dimension) {
  if (rank == kMaxRank) fail(ErrorKind::value, "a result would have more than ", kMaxRank, " dimensions");
  dimensions[rank++] = dimension;
  return *this;
}

ShapeRule& ShapeRule::add(const View& array, int dimension, bool in_c_order) {
  return add({array.shape().begin() + dimension, in_c_order ? nullptr : array.strides().begin() + dimension, 1});
}

ShapeRule& ShapeRule::add_broadcast(const View* a, const View* b, int ignored) {
  const auto rank_of = [](const View* array) { return array != nullptr ? array->rank() : 0; };
  for (int back = std::max(rank_of(a), rank_of(b)); back > ignored; --back) {
    const bool is_from_a = rank_of(b) < back || (rank_of(a) >= back && a->shape()[a->rank() - back] != 1);
    const View& array = is_from_a ? *a : *b;
    add(array, array.rank() - back, true);
  }
  return *this;
}

Dims ShapeRule::shape() const {
  Dims shape = Dims::filled(rank, 0);
  for (int d = 0; d < rank; ++d) shape[d] = dimensions[d].size ? *dimensions[d].size : dimensions[d].fixed_size;
  return shape;
}

Dims ShapeRule::model_strides() const {
  Dims strides = Dims::filled(rank, 0);
  for (int d = 0; d < rank; ++d) strides[d] = dimensions[d].stride ? *dimensions[d].stride : 0;
  return strides;
}

Tensor ShapeRule::allocate(const Context& context) const {
  const Dims sizes = shape();
  return sumexp::allocate(sizes, dense_strides(sizes, model_strides()), dtype, device, context);
}

ShapeRule like(const View& x, DType dtype) {
  ShapeRule rule(dtype, x.device());
  rule.in_place = true;
  for (int d = 0; d < x.rank(); ++d) rule.add(x, d);
  return rule;
}

ShapeRule c_ordered(const View& x, DType dtype) {
  ShapeRule rule(dtype, x.device());
  for (int d = 0; d < x.rank(); ++d) rule.add(x, d, true);
  return rule;
}

ShapeRule rows_of(const View& x, const Axes& axes, DType dtype, bool keepdims) {
  const std::uint32_t reduced = axis_bits(axes.list, x.rank());
  ShapeRule rule(dtype, x.device());
  for (int d = 0; d < x.rank(); ++d) {
    if ((reduced >> d & 1U) == 0) {
      rule.add(x, d);
    } else if (keepdims) {
      rule.add({nullptr, nullptr, 1});
    }
  }
  return rule;
}

}  // namespace sumexp::table
