#include "plan/topk_plan.hpp"

#include <algorithm>
#include <limits>

#include "core/layout.hpp"
#include "plan/tiles.hpp"

namespace sumexp::plan {

std::optional<RowPlan> plan_topk_fold(const RowProblem& problem, const Selection& selection, const DeviceLimits& limits,
                                      const PlanHints& hints) {
  constexpr std::int64_t kShortestPart = 256;
  constexpr std::int64_t kUsualPart = 512;
  constexpr std::int64_t kLongestOwnFold = 256 * kMaxThreads;
  if (hints.strategy != Strategy::automatic) return RowPlan(problem, limits, hints);
  const std::int64_t most_parts = std::min<std::int64_t>(problem.width / kShortestPart, kMaxThreads);
  if (problem.width < 16 * kUsualPart || most_parts < 2 * selection.k) {
    return problem.width > kLongestOwnFold ? std::optional(RowPlan(problem, limits, hints)) : std::nullopt;
  }
  PlanHints many_parts = hints;
  many_parts.strategy = Strategy::split;
  // Such short parts merge within a warp, so they bear a smaller share than usual.
  many_parts.lanes = static_cast<int>(std::max<std::int64_t>(problem.width / most_parts, kUsualPart) *
                                      size_of(problem.lead().dtype) / 128);
  many_parts.parts =
      static_cast<int>(std::min(std::max(ceil_div(problem.width, kUsualPart), 4 * selection.k), most_parts));
  return RowPlan(problem, limits, many_parts);
}

TopkLaunch plan_selection(const RowProblem& problem, const Selection& selection, const std::optional<RowPlan>& fold,
                          void* states, const DeviceLimits& limits) {
  constexpr int kShortTileBytes = 8 << 10;  // so that a second wave of them stays in the cache
  SelectionPlan plan;
  plan.width = problem.width;
  plan.selection = selection;
  plan.batch = static_cast<int>(std::min<std::int64_t>(selection.k, kMaxThreads / 2));
  plan.parts = fold ? static_cast<int>(fold->geometry().parts) : 0;
  plan.part_places = fold ? fold->geometry().extents[kAxis] : static_cast<int>(problem.width);
  plan.floor_from_peaks = selection.k == plan.batch && plan.parts > 1 && 2 * plan.parts >= 3 * plan.batch;
  plan.wide_keys = problem.accumulator == DType::float64 || problem.width > std::numeric_limits<std::int32_t>::max();

  // With twice as many lanes as places wanted, about 1.4 times as many places reach the floor.
  const std::int64_t fewest_lanes = std::min<std::int64_t>(std::int64_t{2} * plan.batch, problem.width);
  const std::int64_t scanned = plan.floor_from_peaks ? selection.k * plan.part_places : problem.width;
  const std::int64_t busy_threads = std::int64_t{limits.multiprocessors} * kResidentThreads;
  const std::int64_t share = std::clamp<std::int64_t>(scanned * problem.rows.product() / busy_threads, kScanPack, 128);
  const int lanes =
      static_cast<int>(std::min<std::int64_t>(power_above(std::max(fewest_lanes, scanned / share)), kMaxThreads));
  const int team = std::min(lanes, kWarp);
  plan.team_bits = std::countr_zero(static_cast<unsigned>(team));
  plan.pieces = FastDivisor(ceil_div(plan.part_places, team * kScanPack));

  RowProblem selecting = problem;
  if (fold) selecting.operands[kStatesIn] = fold->states_at(states, plan.parts);
  TilePlan tiles = plan_grid(selecting, whole_row_geometry(selecting, lanes), Parts::independent);
  plan.rows_offset = tiles.shared_bytes;
  plan.row_bytes = round_up(selection_keys(lanes) * (plan.wide_keys ? 16 : 8) + (lanes + 2) * 4, kChunkBytes);
  tiles.shared_bytes += tiles.map.slots() * plan.row_bytes;
  // The lanes wait for each pack of a row in turn, so they have all of it prefetched.
  tiles.prefetches = !fold && limits.has_sm90_features && problem.lead().axis_stride == 1;
  if (tiles.prefetches && problem.width * tiles.rows * size_of(problem.lead().dtype) <= kShortTileBytes) {
    tiles.lookahead = kResidentThreads / tiles.map.threads * limits.multiprocessors;
  }
  return {tiles, plan};
}

}  // namespace sumexp::plan
