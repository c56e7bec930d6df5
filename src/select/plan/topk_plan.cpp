#include "select/plan/topk_plan.hpp"

#include <ostream>

#include "select/plan/topk_planner.hpp"

namespace sumexp::plan {

TopkPlanner::TopkPlanner(const RowProblem& problem, const Selection& selection, const DeviceLimits& limits,
                         const PlanHints& hints)
    : limits_(limits),
      hints_(hints),
      x_(problem[kScores]),
      result_(problem[kResult]),
      rotates_(rotates_rows(problem)),
      shape_(problem.rows),
      width_(problem.width),
      rows_(problem.rows.product()),
      k_(selection.k),
      neighbours_(!problem.rows.empty() && std::abs(x_.strides[0]) < std::abs(x_.axis_stride) ? problem.rows[0] : 1) {
  // Only the keys of doubles have room for an index past 32 bits.
  const DType accumulator = width_ < (int64_t{1} << 32) - (1 << 16) ? problem.accumulator : DType::float64;

  const bool is_scored = problem[kBias] || problem[kMask] || problem.settings.transforms_x() || k_ > kMostSelected ||
                         result_.dtype != x_.dtype || stride_bits() > 31 ||
                         (accumulator == DType::float64) != (x_.dtype == DType::float64);
  held_ = {is_scored ? accumulator : x_.dtype, is_scored};
  accumulator_bytes_ = size_of(accumulator);
}

TopkPlan TopkPlanner::plan() const {
  using enum PlanHints::Strategy;
  if (hints_.strategy == block || (hints_.strategy == automatic && has_short_rows())) {
    if (const std::optional<ShortRows> plan = short_rows()) return *plan;
  }
  return long_rows();
}

bool TopkPlanner::has_short_rows() const {
  return neighbours_ == 1 ? width_ * size_of(held_.dtype) <= 7 << 10 || width_ < 128 * k_
                          : width_ < 1400 || width_ < 64 * k_;
}

// For blocks that take x in the order of its addresses, `resident` to a multiprocessor. None if x has wide gaps.
Prefetch TopkPlanner::plan_prefetch(int blocks, int resident) const {
  constexpr int64_t kMostEarlyBytes = 24 << 20;
  const int bytes = size_of(x_.dtype);
  int64_t span = 1 + (width_ - 1) * x_.axis_stride;
  for (int d = 0; d < shape_.size(); ++d) span += (shape_[d] - 1) * x_.strides[d];
  const bool goes_forward =
      x_.axis_stride >= 0 && std::ranges::all_of(x_.strides, [](int64_t stride) { return stride >= 0; });
  if (!limits_.has_sm90_features || !goes_forward || span > 2 * width_ * rows_) return {};
  const int64_t share = round_up<int64_t>(ceil_div<int64_t>(span * bytes, blocks), kPacketBytes);
  const auto begin = reinterpret_cast<int64_t>(x_.data);
  return {static_cast<int>(std::min<int64_t>(limits_.multiprocessors * resident, kMostEarlyBytes / share)),
          static_cast<int>(share), begin, begin + span * bytes};
}

TopkPlan plan_topk(const RowProblem& problem, const Selection& selection, const DeviceLimits& limits,
                   const PlanHints& hints) {
  return TopkPlanner(problem, selection, limits, hints).plan();
}

bool fits_one_topk_plan(const RowProblem& problem, const Selection& selection, const DeviceLimits& limits,
                        const PlanHints& hints) {
  constexpr std::int64_t kMostScratchBytes = 256 << 20;
  if (problem.rows.product() > 1 << 30) return false;
  const TopkPlan plan = plan_topk(problem, selection, limits, hints);
  return !std::holds_alternative<LongRows>(plan) || std::get<LongRows>(plan).scratch_bytes <= kMostScratchBytes;
}

std::ostream& operator<<(std::ostream& stream, const TopkPlan& plan) {
  if (const auto* rows = std::get_if<ShortRows>(&plan)) {
    return stream << "top-k of staged rows, " << rows->blocks << " blocks of " << rows->threads << " threads and "
                  << rows->rows << " rows, " << (1 << rows->lane_bits) << " lanes a row"
                  << (rows->picks_packs ? ", packs first" : "")
                  << (rows->most_candidates > 0 ? ", then candidates" : "");
  }
  const auto& rows = std::get<LongRows>(plan);
  return stream << "top-k of " << rows.sections.divisor() << " sections of " << (1 << rows.section_bits) << " a row, "
                << (1 << rows.lane_bits) << " lanes a section, then " << (rows.list_keys > 0 ? "a merge sort and " : "")
                << rows.threads << " threads a row";
}

}  // namespace sumexp::plan
