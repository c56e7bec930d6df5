#include "rows/plan/geometry.hpp"

#include <algorithm>
#include <limits>

#include "core/layout.hpp"

namespace sumexp::plan {

void Geometry::arrange(const RowProblem& problem, std::int64_t teams, std::int64_t lanes, std::int64_t rows) {
  const auto log2_of = [](std::int64_t power) { return std::countr_zero(static_cast<std::uint64_t>(power)); };
  // Warps and blocks exchange states only once, and the kernels that stage nothing have no loop over rows.
  const bool takes_turns =
      lanes <= (columns ? 1 : kWarp) && (parts == 1 || strategy == Strategy::split) && is_staged(kernel);
  if (!takes_turns) rows = std::min(rows, teams);
  extents[kInner] = static_cast<int>(std::min(rows, extent_of(problem, kInner)));
  extents[kOuter] = static_cast<int>(std::min(rows / extents[kInner], extent_of(problem, kOuter)));

  // A thread for each element of the lanes' places leaves none idle, and has a warp read a dense tile in order.
  const bool fits_columns = columns && lanes > 1 && kernel != KernelKind::direct;
  if (fits_columns) teams = std::int64_t{extents[kInner]} * extents[kOuter];
  map.threads = static_cast<int>(round_up<std::int64_t>(teams * lanes, kWarp));
  map.teams = static_cast<int>(fits_columns ? teams : map.threads / lanes);
  const unsigned abreast = !columns ? 1 : fits_columns && extents[kInner] < kWarp ? extents[kInner] : map.teams;
  map.columns = FastDivisor(abreast);
  map.lane_bits = log2_of(lanes);
  map.warp_lane_bits =
      std::has_single_bit(abreast) ? std::clamp(log2_of(kWarp) - log2_of(abreast), 0, map.lane_bits) : 0;
}

Geometry merge_geometry(const RowProblem& problem, std::int64_t count) {
  constexpr std::int64_t kStatesALane = 4;
  constexpr std::int64_t kMostStatesALane = 16;
  const std::int64_t lanes = std::min<std::int64_t>(power_above(ceil_div(count, kStatesALane)), kMaxThreads);
  const std::int64_t teams = std::max<std::int64_t>(kUsualThreads / lanes, 1);
  Geometry geometry;
  geometry.arrange(problem, teams, lanes, teams);
  if (has_few_row_dimensions(problem)) geometry.kernel = KernelKind::direct;
  geometry.extents[kAxis] = static_cast<int>(std::min(count, lanes * kMostStatesALane));
  geometry.parts = ceil_div<std::int64_t>(count, geometry.extents[kAxis]);
  return geometry;
}

bool can_share_buffer(const RowProblem& problem, Slot input) {
  const RowOperand& out = problem[kOut];
  if (!out || size_of(problem[input].dtype) != size_of(out.dtype)) return false;
  auto difference = reinterpret_cast<std::intptr_t>(out.data) - reinterpret_cast<std::intptr_t>(problem[input].data);
  for (int dim = 0; dim <= problem.rows.size(); ++dim) {
    difference |= byte_stride(problem, kOut, dim) - byte_stride(problem, input, dim);
  }
  return difference % kPacketBytes == 0;
}

bool has_few_row_dimensions(const RowProblem& problem) {
  return problem.rows.size() < kTileDims && problem.rows.product() <= std::numeric_limits<int>::max();
}

}  // namespace sumexp::plan
