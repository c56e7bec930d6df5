#include "rows/dispatch.hpp"

#include <algorithm>
#include <bit>

#include "core/layout.hpp"
#include "rows/cpu/rows.hpp"
#include "rows/cuda/rows.hpp"
#include "rows/row_ops.hpp"
#include "runtime/devices.hpp"

namespace sumexp {
namespace {

void sort_and_merge_rows(RowProblem& problem) {
  std::array<Dims*, kSlots> strides{};
  std::size_t count = 0;
  for (RowOperand& operand : problem.operands) {
    if (!operand.strides.empty()) strides[count++] = &operand.strides;
  }
  sort_and_merge(problem.rows, std::span(strides.data(), count));
}

void remove(RowProblem& problem, std::initializer_list<Slot> slots) {
  for (const Slot slot : slots) problem.operands[slot] = {};
}

// The part of the problem over the axes, or over the other dimensions, as its sorted and merged `rows`.
RowProblem part(const RowTask& task, bool reduced) {
  RowProblem problem = task.problem;
  for (int d = 0; d < problem.rows.size(); ++d) {
    if (task.reduces(d) != reduced) problem.rows[d] = 1;
  }
  sort_and_merge_rows(problem);
  return problem;
}

RowProblem canonical(const RowTask& task, const RowProblem& axes, int axis) {
  RowProblem problem = part(task, false);
  problem.width = axes.rows.product() == 0 ? 0 : axes.rows.empty() ? 1 : axes.rows[axis];
  problem.settings.length = std::min(problem.settings.length, problem.width);
  for (int slot = 0; slot < kSlots; ++slot) {
    problem.operands[slot].axis_stride = axes.operands[slot].strides[axis];
  }
  return problem;
}

RowProblem canonical_for_one_axis(const RowTask& task) {
  const int axis = std::countr_zero(task.axes);
  RowProblem problem = part(task, false);
  problem.width = task.problem.rows[axis];
  problem.settings.length = std::min(problem.settings.length, problem.width);
  for (int slot = 0; slot < kSlots; ++slot) {
    // Results and states have an axis of another length than the input's, so a width of 1 says nothing about theirs.
    if (problem.width != 1 || slot >= kResult)
      problem.operands[slot].axis_stride = task.problem.operands[slot].strides[axis];
  }
  return problem;
}

void dispatch(const RowProblem& problem, Device device, const Context& context) {
  if constexpr (kHasCuda) {
    if (device.is_cuda()) return gpu::run_rows(problem, device, context);
  }
  host::run_rows(problem, context);
}

// Axes that no single stride spans: folds along the longest, merges those states, and emits from the merged ones.
void run_over_several_axes(const RowTask& task, const RowProblem& axes, const Context& context) {
  const int axis = static_cast<int>(std::max_element(axes.rows.begin(), axes.rows.end()) - axes.rows.begin());
  RowProblem merging = canonical(task, axes, axis);
  const std::int64_t fields = ops::state_fields(merging.op);
  const std::int64_t pieces = axes.rows.product() / merging.width;
  const std::int64_t rows = merging.rows.product();
  const Tensor states = allocate({rows * (pieces + 1) * fields}, {1}, merging.accumulator, task.device, context);

  // Each row has its pieces' states, and after them the merged one.
  const RowOperand piece_states = ops::dense_states(merging, states.data(), pieces + 1);
  RowOperand row_states = piece_states;
  row_states.data = states.restrided({}, {}, pieces * fields).data();

  // The other axes become rows.
  RowProblem folding = merging;
  RowProblem emitting = merging;
  folding.operands[kStatesOut] = piece_states;
  emitting.operands[kStatesIn] = row_states;
  emitting.states_in = 1;
  for (RowProblem* problem : {&folding, &emitting}) {
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!problem->operands[slot]) continue;
      std::int64_t piece_stride = fields;
      for (int d = 0; d < axes.rows.size(); ++d) {
        if (d == axis) continue;
        problem->operands[slot].strides.push_back(slot == kStatesOut ? piece_stride : axes.operands[slot].strides[d]);
        piece_stride *= axes.rows[d];
      }
    }
    for (int d = 0; d < axes.rows.size(); ++d) {
      if (d != axis) problem->rows.push_back(axes.rows[d]);
    }
    sort_and_merge_rows(*problem);
  }

  remove(folding, {kOut, kResult});
  dispatch(folding, task.device, context);
  remove(merging, {kOut});
  merging.operands[kStatesIn] = piece_states;
  merging.states_in = pieces;
  if (emitting[kOut]) merging.operands[kStatesOut] = row_states;
  dispatch(merging, task.device, context);
  if (emitting[kOut]) dispatch(emitting, task.device, context);
}

}  // namespace

void run_rows(const RowTask& task, const Context& context) {
  check_available(task.device);
  if (task.problem.rows.product() == 0) {
    const bool has_results = task.problem[kResult] || task.problem[kStatesOut];
    if (!has_results || part(task, false).rows.product() == 0) return;
  }
  if (std::has_single_bit(task.axes)) return dispatch(canonical_for_one_axis(task), task.device, context);
  const RowProblem axes = part(task, true);
  if (axes.rows.size() > 1 && axes.rows.product() > 0) return run_over_several_axes(task, axes, context);
  dispatch(canonical(task, axes, 0), task.device, context);
}

void select_top(const RowTask& task, const Selection& selection, const Context& context) {
  if (selection.k == 0 || task.problem.rows.product() == 0) return;
  const RowProblem problem = canonical_for_one_axis(task);
  if constexpr (kHasCuda) {
    if (task.device.is_cuda()) return gpu::select_top(problem, selection, task.device, context);
  }
  host::select_top(problem, selection, context);
}

Tensor total_target_weight(const RowTask& task, const Context& context) {
  Tensor divisor = allocate({}, {}, DType::float64, task.device, context);
  auto* total = static_cast<double*>(divisor.data());
  RowTask alone{{.rows = task.problem.rows, .operands = {}, .settings = task.problem.settings}, task.axes, task.device};
  alone.problem.operands[kTarget] = task.problem[kTarget];
  const RowProblem targets = part(alone, false);
  if (!task.device.is_cuda()) host::total_mean_weight(targets, total, context);
  if constexpr (kHasCuda) {
    if (task.device.is_cuda()) gpu::total_mean_weight(targets, total, task.device, context);
  }
  return divisor;
}

}  // namespace sumexp
