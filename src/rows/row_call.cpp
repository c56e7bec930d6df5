#include "rows/row_call.hpp"

#include <bit>

#include "core/broadcast.hpp"
#include "core/checks.hpp"
#include "core/description.hpp"
#include "core/fail.hpp"
#include "core/layout.hpp"
#include "rows/row_ops.hpp"
#include "tensor/map_call.hpp"

namespace sumexp {

RowCall::RowCall(RowOp op, const View& lead, const Axes& axes, DType accumulator, const Context& context)
    : context_(context) {
  task_.axes = axis_bits(axes.list, lead.rank());
  task_.device = lead.device();
  task_.problem.op = op;
  task_.problem.accumulator = accumulator;
  task_.problem.rows = lead.shape();
  settings().length = lead.size();
}

Dims RowCall::row_shape(bool keepdims) const {
  Dims rows;
  for (int d = 0; d < shape().size(); ++d) {
    if (keepdims || !task_.reduces(d)) rows.push_back(task_.reduces(d) ? 1 : shape()[d]);
  }
  return rows;
}

int RowCall::single_axis(const char* needs) const {
  if (!std::has_single_bit(task_.axes)) {
    fail(ErrorKind::value, needs, " needs exactly one axis, not ", std::popcount(task_.axes), " of shape ", shape());
  }
  return std::countr_zero(task_.axes);
}

Dims RowCall::spread(const Dims& row_strides, std::int64_t axis_stride) const {
  Dims strides = shape();
  for (int d = 0, next = 0; d < strides.size(); ++d) strides[d] = task_.reduces(d) ? axis_stride : row_strides[next++];
  return strides;
}

void RowCall::read_places(Slot slot, const View& view, const char* name) {
  check_device(view, device(), name);
  bind(slot, buffer_of(view), broadcast_strides(view, shape(), name));
}

void RowCall::read_rows(Slot slot, const View& view, const char* name, bool keepdims) {
  check_device(view, device(), name);
  const Dims rows = row_shape(keepdims);
  if (view.rank() != 0 && view.rank() != rows.size()) {
    fail(ErrorKind::value, name, " of shape ", view.shape(), " must be a scalar, or have one dimension for each of ",
         rows);
  }
  const Dims strides = broadcast_strides(view, rows, name);
  bind(slot, buffer_of(view), keepdims ? strides : spread(strides));
}

const View& RowCall::floating(const View& view) {
  if (is_floating(view.dtype()))
    return view;  // NOLINT(bugprone-return-const-ref-from-parameter): views outlive the call
  return converted(view, DType::float64);
}

const View& RowCall::converted(const View& view, DType dtype) {
  check_device(view, device(), "an operand");
  if (is_description(view)) return scratch_.emplace_back(description(dtype, view.shape(), view.strides(), device()));
  const View distinct = without_repeats(view, view.rank());
  const Tensor copy = dense_copy(distinct, dense_strides(distinct.shape(), distinct.strides()), dtype, context_);
  return scratch_.emplace_back(copy.broadcast_to(view.shape()));
}

void RowCall::write_rows(Slot slot, const View& result, bool keepdims) {
  Dims strides = result.strides();
  for (int d = strides.size() - 1; keepdims && d >= 0; --d) {
    if (task_.reduces(d)) strides.erase(d);
  }
  bind(slot, buffer_of(result), spread(strides));
}

void RowCall::read_states(const View& states, std::int64_t further_fields) {
  check_device(states, device(), "states");
  Dims expected = row_shape();
  expected.push_back(ops::state_fields(task_.problem.op) + further_fields);
  expected.insert(0, states.rank() > 0 ? std::max<std::int64_t>(states.shape()[0], 1) : 1);
  check_same_shape(states, expected, "states");
  if (states.dtype() != accumulator()) {
    fail(ErrorKind::type, "states have dtype ", states.dtype(), ", expected ", accumulator());
  }
  Dims strides = states.strides();
  if (states.size() > 0 && strides[strides.size() - 1] != 1) {
    fail(ErrorKind::value, "states with strides ", strides, " do not have their fields adjacent");
  }
  strides.erase(0);
  bind(kStatesIn, buffer_of(states), spread(strides, states.strides()[0]));
  task_.problem.states_in = expected[0];
}

void sum_rows(const View& x, const Axes& axes, const View& out, const Context& context, const RowSettings& scale) {
  RowCall call(RowOp::sum, x, axes, accumulator_for(x.dtype(), out.dtype()), context);
  call.settings().factor = scale.factor;
  call.settings().divisor = scale.divisor;
  call.settings().empty_is_zero = scale.empty_is_zero;
  call.read_places(kFirst, call.floating(x), "x");
  call.write_rows(kResult, out, out.rank() == x.rank());
  call.run();
}

}  // namespace sumexp
