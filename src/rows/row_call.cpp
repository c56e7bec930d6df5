#include "rows/row_call.hpp"

#include <bit>

#include "core/broadcast.hpp"
#include "core/checks.hpp"
#include "core/fail.hpp"
#include "core/layout.hpp"
#include "rows/row_ops.hpp"
#include "runtime/devices.hpp"
#include "tensor/map_call.hpp"

namespace sumexp {

RowCall::RowCall(RowOp op, const View& lead, const Axes& axes, DType accumulator, const Context& context)
    : lead_(lead), context_(context) {
  check_available(lead.device());
  problem_.op = op;
  problem_.accumulator = accumulator;
  problem_.settings.length = lead.size();
  const std::uint32_t all = (1U << lead.rank()) - 1;
  if (!axes.list) {
    reduced_ = all;
    return;
  }
  for (const std::int64_t axis : *axes.list) {
    // A 0-d array is a row of one place.
    const std::uint32_t bit =
        lead.rank() == 0 && (axis == 0 || axis == -1) ? 1U : 1U << checked_axis(axis, lead.rank());
    if ((reduced_ & bit) != 0) fail(ErrorKind::value, "axis ", axis, " is repeated in ", *axes.list);
    reduced_ |= bit;
  }
  reduced_ &= all;
}

Dims RowCall::without_axes(Dims dims, bool keepdims) const {
  for (int d = dims.size() - 1; d >= 0; --d) {
    if (reduces(d) && keepdims) dims[d] = 1;
    if (reduces(d) && !keepdims) dims.erase(d);
  }
  return dims;
}

Dims RowCall::row_shape(bool keepdims) const { return without_axes(shape(), keepdims); }

int RowCall::single_axis(const char* needs) const {
  if (!std::has_single_bit(reduced_)) {
    fail(ErrorKind::value, needs, " needs exactly one axis, not ", std::popcount(reduced_), " of shape ", shape());
  }
  return std::countr_zero(reduced_);
}

Dims RowCall::spread(const Dims& row_strides, std::int64_t axis_stride) const {
  Dims strides = shape();
  for (int d = 0, next = 0; d < strides.size(); ++d) strides[d] = reduces(d) ? axis_stride : row_strides[next++];
  return strides;
}

void RowCall::bind(Slot slot, Buffer buffer, const Dims& strides) { problem_.operands[slot] = {buffer, 0, strides}; }

void RowCall::add_input(const View& view, const char* role, bool may_be_out) {
  check_device(view, device(), role);
  inputs_.at(input_count_++) = {&view, role, may_be_out};
}

void RowCall::read_aside(const View& view, const char* role) { add_input(view, role, false); }

void RowCall::read_places(Slot slot, const View& view, const char* role) {
  add_input(view, role, true);
  bind(slot, buffer_of(view), broadcast_strides(view, shape(), role));
}

void RowCall::read_rows(Slot slot, const View& view, const char* role, bool keepdims) {
  add_input(view, role, false);
  const Dims rows = row_shape(keepdims);
  if (view.rank() != 0 && view.rank() != rows.size()) {
    fail(ErrorKind::value, role, " of shape ", view.shape(), " must be a scalar, or have one dimension for each of ",
         rows);
  }
  const Dims strides = broadcast_strides(view, rows, role);
  bind(slot, buffer_of(view), keepdims ? strides : spread(strides));
}

const View& RowCall::floating(const View& view) {
  if (is_floating(view.dtype()))
    return view;  // NOLINT(bugprone-return-const-ref-from-parameter): views outlive the call
  return converted(view, DType::float64);
}

const View& RowCall::converted(const View& view, DType dtype) {
  check_device(view, device(), "an operand");
  const View distinct = without_repeats(view, view.rank());
  const Tensor copy = dense_copy(distinct, dense_strides(distinct.shape(), distinct.strides()), dtype, context_);
  return *scratch_.emplace_back(std::make_unique<Tensor>(copy.broadcast_to(view.shape())));
}

Tensor RowCall::write_places(const std::optional<View>& out, DType dtype) {
  if (out) {
    check_out(*out, shape(), dtype, device());
    for (int i = 0; i < input_count_; ++i) check_apart(*out, *inputs_[i].view, inputs_[i].role, inputs_[i].may_be_out);
  }
  Tensor result = out ? Tensor(*out, nullptr)
                      : allocate(shape(), dense_strides(shape(), lead_.strides()), dtype, device(), context_);
  bind(kOut, buffer_of(result), result.strides());
  return result;
}

Tensor RowCall::write_rows(Slot slot, DType dtype, bool keepdims) {
  const Dims rows = row_shape(keepdims);
  const Dims strides = dense_strides(rows, without_axes(lead_.strides(), keepdims));
  Tensor result = allocate(rows, strides, dtype, device(), context_);
  bind(slot, buffer_of(result), spread(keepdims ? without_axes(strides) : strides));
  return result;
}

Tensor RowCall::write_along_axis(Slot slot, DType dtype, std::int64_t width) {
  Dims narrowed = shape();
  narrowed[single_axis("it")] = width;
  Tensor result = allocate(narrowed, dense_strides(narrowed, lead_.strides()), dtype, device(), context_);
  bind(slot, buffer_of(result), result.strides());
  return result;
}

Tensor RowCall::write_states() {
  Dims states = row_shape();
  states.push_back(ops::state_fields(problem_.op));
  Tensor result = allocate(states, View::c_strides(states), accumulator(), device(), context_);
  bind(kStatesOut, buffer_of(result), spread(result.strides()));
  return result;
}

void RowCall::read_states(const View& states) {
  add_input(states, "states", false);
  Dims expected = row_shape();
  expected.push_back(ops::state_fields(problem_.op));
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
  problem_.states_in = expected[0];
}

}  // namespace sumexp
