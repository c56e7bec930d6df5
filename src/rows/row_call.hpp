#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "rows/problem.hpp"
#include "sumexp/softmax.hpp"

namespace sumexp {

inline DType accumulator_for(DType a, DType b = DType::float32) {
  const auto is_wide = [](DType dtype) { return size_of(dtype) >= 4 && dtype != DType::float32; };
  return is_wide(a) || is_wide(b) ? DType::float64 : DType::float32;
}

// Collects and checks the operands of one row operation, brings them into canonical form, and runs it.
// The views that it reads must outlive it.
class RowCall {
 public:
  // `lead` gives the shape, the device and the order in memory of new results.
  RowCall(RowOp op, const View& lead, const Axes& axes, DType accumulator, const Context& context);

  RowSettings& settings() { return problem_.settings; }
  [[nodiscard]] Device device() const { return lead_.device(); }
  [[nodiscard]] const Dims& shape() const { return lead_.shape(); }
  [[nodiscard]] DType accumulator() const { return problem_.accumulator; }
  // Makes the accumulator float64 if float32 cannot hold values of this dtype, unless it has been fixed.
  void widen_for(DType dtype) {
    if (!is_accumulator_fixed_) problem_.accumulator = accumulator_for(problem_.accumulator, dtype);
  }
  void fix_accumulator() { is_accumulator_fixed_ = true; }
  [[nodiscard]] bool reduces(int axis) const { return (reduced_ >> axis & 1U) != 0; }
  // The shape with the axes removed, or kept with size 1.
  [[nodiscard]] Dims row_shape(bool keepdims = false) const;
  // Throws, naming what `needs` it, unless there is exactly one.
  [[nodiscard]] int single_axis(const char* needs) const;

  // An input that broadcasts to the whole shape.
  void read_places(Slot slot, const View& view, const char* role);
  // An input that is 0-d, or broadcasts to the row shape and has its rank.
  void read_rows(Slot slot, const View& view, const char* role, bool keepdims = false);
  // Gives a slot strides over the whole shape, unchecked.
  void bind(Slot slot, Buffer buffer, const Dims& strides);
  // Strides over the row shape, spread over the whole shape with `axis_stride` on the axes.
  [[nodiscard]] Dims spread(const Dims& row_strides, std::int64_t axis_stride = 0) const;
  // An input that the call reads by other means than a slot.
  void read_aside(const View& view, const char* role);
  // A copy in scratch memory that lasts as long as the call.
  const View& converted(const View& view, DType dtype);
  // Integers so, as float64.
  const View& floating(const View& view);

  // Where the emitted values go: `out` after checking it against the inputs so far, or a new tensor.
  Tensor write_places(const std::optional<View>& out, DType dtype);
  Tensor write_rows(Slot slot, DType dtype, bool keepdims = false);
  // A new tensor like the input, but for `width` places along the single axis.
  Tensor write_along_axis(Slot slot, DType dtype, std::int64_t width);
  Tensor write_states();
  // States of several parts of each row, stacked on a first dimension. They replace the fold.
  void read_states(const View& states);

  // Makes the total weight of the targets the divisor. The caller keeps it until the call has run.
  std::optional<Tensor> divide_by_target_weight();
  void run();
  void select_top(const Selection& selection);

 private:
  struct Input {
    const View* view;
    const char* role;
    bool may_be_out;
  };

  void add_input(const View& view, const char* role, bool may_be_out);
  [[nodiscard]] Dims without_axes(Dims dims, bool keepdims = false) const;
  // The part of the problem over the reduced or the other dimensions, as its sorted and merged `rows`.
  [[nodiscard]] RowProblem part(bool reduced) const;
  [[nodiscard]] RowProblem canonical(const RowProblem& axes, int axis) const;
  [[nodiscard]] RowProblem canonical_for_one_axis() const;
  void run_over_several_axes(const RowProblem& axes);
  void dispatch(const RowProblem& problem) const;

  const View& lead_;
  const Context& context_;
  std::uint32_t reduced_ = 0;  // a bit for each axis
  RowProblem problem_;         // with strides over the whole shape
  std::array<Input, kSlots> inputs_;
  int input_count_ = 0;
  bool is_accumulator_fixed_ = false;
  std::vector<std::unique_ptr<Tensor>> scratch_;
};

inline Buffer buffer_of(const View& view) { return {view.data(), view.dtype()}; }

}  // namespace sumexp
