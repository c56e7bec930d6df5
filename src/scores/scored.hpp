#pragma once

#include "scores/options.hpp"
#include "table/operation.hpp"

namespace sumexp {

// The arguments of an operation on the scores of one array.
struct Scored {
  View x = table::unset();
  SoftmaxOptions options = {};

  void list(const table::Visitor& each) {
    each({"x", &x, table::Role::scores});
    list_scores(each, options);
  }
  [[nodiscard]] DType dtype() const {
    if (!options.dtype && !is_floating(x.dtype())) {
      fail(ErrorKind::type, "scores of dtype ", x.dtype(), " need a floating-point dtype= for the result");
    }
    const DType dtype = options.dtype.value_or(x.dtype());
    if (!is_floating(dtype)) fail(ErrorKind::type, "dtype must be floating point, not ", dtype);
    return dtype;
  }
  [[nodiscard]] RowCall read(RowOp op, const Context& context) const {
    const DType input = is_floating(x.dtype()) ? x.dtype() : DType::float64;
    RowCall call(op, x, options.axis, accumulator_for(input, dtype()), context);
    call.read_places(kScores, call.floating(x), "x");
    read_scores(call, options);
    return call;
  }
};

}  // namespace sumexp
