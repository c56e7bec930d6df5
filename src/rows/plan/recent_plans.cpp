#include "rows/plan/recent_plans.hpp"

namespace sumexp::plan {

Launches* RecentPlans::find(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints) {
  constexpr std::intptr_t kWidestAlignment = 256;  // that a plan may depend on
  std::vector<std::int64_t>& layout = sought_.layout;
  layout = {problem.width, static_cast<int>(problem.op), static_cast<int>(problem.accumulator), problem.states_in,

            problem.rows.size()};
  for (const std::int64_t size : problem.rows) layout.push_back(size);
  for (int slot = 0; slot < kSlots; ++slot) {
    const RowOperand& operand = problem.operands[slot];
    if (!operand && slot != kQuery) continue;
    const std::intptr_t alignment = reinterpret_cast<std::intptr_t>(operand.data) % kWidestAlignment;
    layout.push_back((alignment << 16) + (slot << 8) + static_cast<int>(operand.dtype));
    layout.push_back(operand.axis_stride);
    for (int d = 0; d < problem.rows.size(); ++d) layout.push_back(operand.strides[d]);
  }
  sought_.limits = limits;
  sought_.hints = hints;
  sought_.settings = problem.settings;
  sought_.settings.divisor = sought_.settings.class_weight = {};

  for (Entry& entry : entries_) {
    if (entry.key == sought_) return &entry.launches;
  }
  return nullptr;
}

Launches& RecentPlans::keep(Launches launches) {
  Entry& entry = entries_.size() < kCapacity ? entries_.emplace_back() : entries_[oldest_++ % kCapacity];
  entry.key = sought_;
  return entry.launches = std::move(launches);
}

}  // namespace sumexp::plan
