#include "select/plan/topk_rows.hpp"

#include <algorithm>

namespace sumexp::plan {

bool rotates_rows(const RowProblem& problem) {
  std::int64_t last_begin = problem.settings.window_begin;
  for (int d = 0; d < problem.rows.size(); ++d) last_begin += (problem.rows[d] - 1) * problem[kQuery].strides[d];
  return last_begin > 0 && !problem[kBias] && !problem[kMask];
}

TopkRows::TopkRows(const RowProblem& problem, const Selection& selection)
    : selection(selection),
      width(problem.width),
      indices(static_cast<std::int64_t*>(problem[kSecondResult].data)),
      count(static_cast<int>(problem.rows.product())),
      wraps(std::max(problem.rows.size() - 1, 0)),
      rotates(rotates_rows(problem)),
      has_sink(problem[kSink] || problem.settings.sink != -std::numeric_limits<double>::infinity()),
      operands{} {
  for (int d = 0; d < wraps; ++d) sizes[d] = FastDivisor(problem.rows[d]);
  for (int i = 0; i < kSlots; ++i) {
    const auto slot = static_cast<Slot>(i);
    const RowOperand& given = problem[slot];
    if ((kSlotsRead >> slot & 1U) == 0 || !problem.has(slot)) continue;
    slots |= 1U << slot;
    Operand& operand = operands[position_of(slot)] = {
        given, std::countr_zero<unsigned>(size_of(given.dtype)), given.axis_stride, given.strides[0], {}};
    for (int d = 0; d < wraps; ++d) operand.jumps[d] = given.strides[d + 1] - given.strides[d] * problem.rows[d];
  }
}

void for_each_slice(const RowProblem& problem, const std::function<bool(const RowProblem&)>& fits,
                    const std::function<void(const RowProblem&)>& visitor) {
  if (problem.rows.product() == 1 || fits(problem)) return visitor(problem);
  int outermost = problem.rows.size() - 1;
  while (problem.rows[outermost] == 1) --outermost;
  const std::int64_t half = problem.rows[outermost] / 2;
  RowProblem slice = problem;
  slice.rows[outermost] = half;
  for_each_slice(slice, fits, visitor);
  slice.rows[outermost] = problem.rows[outermost] - half;
  slice.settings.window_begin += half * problem[kQuery].strides[outermost];
  slice.settings.window_end += half * problem[kQuery].strides[outermost];
  for (RowOperand& operand : slice.operands) {
    if (!operand) continue;
    operand.data = static_cast<std::byte*>(operand.data) + half * operand.strides[outermost] * size_of(operand.dtype);
  }
  for_each_slice(slice, fits, visitor);
}

}  // namespace sumexp::plan
