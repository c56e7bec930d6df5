#pragma once

#include <list>

#include "rows/dispatch.hpp"
#include "sumexp/softmax.hpp"

namespace sumexp {

// Checks the operands of one row operation, and gives each its slot. Their memory must outlive it.
class RowCall {
 public:
  // `lead` gives the shape and the device.
  RowCall(RowOp op, const View& lead, const Axes& axes, DType accumulator, const Context& context);

  RowSettings& settings() { return task_.problem.settings; }
  [[nodiscard]] const RowTask& task() const { return task_; }
  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] Device device() const { return task_.device; }
  [[nodiscard]] const Dims& shape() const { return task_.problem.rows; }
  [[nodiscard]] DType accumulator() const { return task_.problem.accumulator; }
  // The same call of another operation.
  [[nodiscard]] RowCall as(RowOp op) const {
    RowCall call = *this;
    call.task_.problem.op = op;
    return call;
  }
  // Makes the accumulator float64 if float32 cannot hold values of this dtype, unless it has been fixed.
  void widen_for(DType dtype) {
    if (!is_accumulator_fixed_) task_.problem.accumulator = accumulator_for(accumulator(), dtype);
  }
  void fix_accumulator(DType dtype) {
    task_.problem.accumulator = dtype;
    is_accumulator_fixed_ = true;
  }
  // The shape with the axes removed, or kept with size 1.
  [[nodiscard]] Dims row_shape(bool keepdims = false) const;
  // Throws, naming what `needs` it, unless there is exactly one.
  [[nodiscard]] int single_axis(const char* needs) const;

  // An input that broadcasts to the whole shape. Errors call it `name`.
  void read_places(Slot slot, const View& view, const char* name);
  // An input that is 0-d, or broadcasts to the row shape and has its rank.
  void read_rows(Slot slot, const View& view, const char* name, bool keepdims = false);
  // States of several parts of each row, stacked on a first dimension. They replace the fold. Each is followed by
  // `further_fields` that the row kernels pass over.
  void read_states(const View& states, std::int64_t further_fields = 0);
  // Results, unchecked. One with a value a row may have further dimensions, for the fields of a state.
  void write_places(Slot slot, const View& result) { bind(slot, buffer_of(result), result.strides()); }
  void write_rows(Slot slot, const View& result, bool keepdims = false);
  // Gives a slot strides over the whole shape, unchecked.
  void bind(Slot slot, Buffer buffer, const Dims& strides) { task_.problem.operands[slot] = {buffer, 0, strides}; }
  // Strides over the row shape, spread over the whole shape with `axis_stride` on the axes.
  [[nodiscard]] Dims spread(const Dims& row_strides, std::int64_t axis_stride = 0) const;

  // A copy in scratch memory that lasts as long as the call.
  const View& converted(const View& view, DType dtype);
  // The view itself if it is floating point, and else such a copy in float64.
  const View& floating(const View& view);

  void run() const { run_rows(task_, context_); }
  // Runs, and emits into `out`.
  void run_into(const View& out) {
    write_places(kOut, out);
    run();
  }

 private:
  RowTask task_;
  const Context& context_;
  bool is_accumulator_fixed_ = false;
  std::list<View> scratch_;
};

// Sums x over the axes into `out`, which may keep them. Of `scale`, the factor, the divisor and empty_is_zero apply.
void sum_rows(const View& x, const Axes& axes, const View& out, const Context& context, const RowSettings& scale = {});

}  // namespace sumexp
