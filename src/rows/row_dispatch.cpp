// The half of RowCall that brings a problem into canonical form and hands it to a back end.
#include <algorithm>
#include <bit>

#include "core/layout.hpp"
#include "rows/cpu/rows.hpp"
#include "rows/cuda/rows.hpp"
#include "rows/row_call.hpp"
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

}  // namespace

RowProblem RowCall::part(bool reduced) const {
  RowProblem problem = problem_;
  problem.rows = shape();
  for (int d = 0; d < shape().size(); ++d) {
    if (reduces(d) != reduced) problem.rows[d] = 1;
  }
  sort_and_merge_rows(problem);
  return problem;
}

RowProblem RowCall::canonical(const RowProblem& axes, int axis) const {
  RowProblem problem = part(false);
  problem.width = axes.rows.product() == 0 ? 0 : axes.rows.empty() ? 1 : axes.rows[axis];
  problem.settings.length = std::min(problem.settings.length, problem.width);
  for (int slot = 0; slot < kSlots; ++slot) {
    problem.operands[slot].axis_stride = axes.operands[slot].strides[axis];
  }
  return problem;
}

RowProblem RowCall::canonical_for_one_axis() const {
  const int axis = std::countr_zero(reduced_);
  RowProblem problem = part(false);
  problem.width = shape()[axis];
  problem.settings.length = std::min(problem.settings.length, problem.width);
  for (int slot = 0; slot < kSlots; ++slot) {
    // Results and states have an axis of another length than the input's, so a width of 1 says nothing about theirs.
    if (problem.width != 1 || slot >= kResult)
      problem.operands[slot].axis_stride = problem_.operands[slot].strides[axis];
  }
  return problem;
}

void RowCall::dispatch(const RowProblem& problem) const {
  if constexpr (kHasCuda) {
    if (device().is_cuda()) return gpu::run_rows(problem, device(), context_);
  }
  host::run_rows(problem, context_);
}

void RowCall::run() {
  const bool has_results = problem_[kResult] || problem_[kStatesOut];
  if (shape().product() == 0 && (!has_results || row_shape().product() == 0)) return;
  if (std::has_single_bit(reduced_)) return dispatch(canonical_for_one_axis());
  const RowProblem axes = part(true);
  if (axes.rows.size() > 1 && axes.rows.product() > 0) return run_over_several_axes(axes);
  dispatch(canonical(axes, 0));
}

// Axes that no single stride spans: folds along the longest, merges those states, and emits from the merged ones.
void RowCall::run_over_several_axes(const RowProblem& axes) {
  const int axis = static_cast<int>(std::max_element(axes.rows.begin(), axes.rows.end()) - axes.rows.begin());
  RowProblem merging = canonical(axes, axis);
  const std::int64_t fields = ops::state_fields(merging.op);
  const std::int64_t pieces = axes.rows.product() / merging.width;
  const std::int64_t rows = merging.rows.product();
  const Tensor states = allocate({rows * (pieces + 1) * fields}, {1}, accumulator(), device(), context_);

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
  dispatch(folding);
  remove(merging, {kOut});
  merging.operands[kStatesIn] = piece_states;
  merging.states_in = pieces;
  if (emitting[kOut]) merging.operands[kStatesOut] = row_states;
  dispatch(merging);
  if (emitting[kOut]) dispatch(emitting);
}

void RowCall::select_top(const Selection& selection) {
  if (selection.k == 0 || shape().product() == 0) return;
  const RowProblem problem = canonical_for_one_axis();
  if constexpr (kHasCuda) {
    if (device().is_cuda()) return gpu::select_top(problem, selection, device(), context_);
  }
  host::select_top(problem, selection, context_);
}

std::optional<Tensor> RowCall::divide_by_target_weight() {
  if (row_shape().product() == 0) {
    settings().factor = ops::kInfinity;
    return {};
  }
  Tensor divisor = allocate({}, {}, DType::float64, device(), context_);
  settings().divisor = buffer_of(divisor);
  auto* total = static_cast<double*>(divisor.data());
  RowProblem targets;
  targets.rows = row_shape();
  targets.operands[kTarget] = {problem_[kTarget], 0, without_axes(problem_[kTarget].strides)};
  targets.settings = settings();
  sort_and_merge_rows(targets);
  if (!device().is_cuda()) host::total_mean_weight(targets, total, context_);
  if constexpr (kHasCuda) {
    if (device().is_cuda()) gpu::total_mean_weight(targets, total, device(), context_);
  }
  return divisor;
}

}  // namespace sumexp
