#include "core/fail.hpp"
#include "core/layout.hpp"
#include "rows/row_call.hpp"
#include "tensor/map_call.hpp"

namespace sumexp {
namespace {

Dims summed_axes(const Dims& from, const Dims& to) {
  const int added = from.size() - to.size();
  Dims axes;
  for (int d = 0; d < from.size() || added < 0; ++d) {
    if (added < 0 || (d >= added && to[d - added] != from[d] && to[d - added] != 1)) {
      fail(ErrorKind::value, "shape ", to, " does not broadcast to ", from);
    }
    if (from[d] != (d < added ? 1 : to[d - added])) axes.push_back(d);
  }
  return axes;
}

Tensor sum_over(const View& x, const Dims& axes, const Context& context) {
  const bool is_float = is_floating(x.dtype());
  const DType dtype = is_float ? x.dtype() : DType::int64;
  if (axes.empty()) return dense_copy(x, dense_strides(x.shape(), x.strides()), dtype, context);
  const DType summed = is_float ? dtype : DType::float64;
  RowCall call(RowOp::sum, x, Axes(std::optional(axes)), accumulator_for(summed), context);
  call.read_places(kFirst, call.floating(x), "x");
  Tensor sums = call.write_rows(kResult, summed, true);
  call.run();
  return is_float ? sums : dense_copy(sums, sums.strides(), dtype, context);
}

}  // namespace

Tensor sum_to(const View& x, const Dims& shape, const Context& context) {
  return named("sum_to", [&] {
    Tensor sums = sum_over(x, summed_axes(x.shape(), shape), context);
    while (sums.rank() > shape.size()) sums = sums.select(0, 0);
    return sums;
  });
}

}  // namespace sumexp
