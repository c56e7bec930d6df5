#include "cpu/tiling.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>
#include <sstream>

#include "core/layout.hpp"
#include "cpu/threads.hpp"

namespace sumexp::host {
namespace {

constexpr std::int64_t kTileBytes = 16 << 10;       // of one operand, so that a tile's passes stay in the first cache
constexpr std::int64_t kResidentBytes = 256 << 10;  // up to here whole rows stay in the second, and keep their weights
constexpr std::int64_t kRunBytes = 1024;            // of neighbouring rows, below which strided reads waste bandwidth
constexpr std::int64_t kMostRows = 512;
constexpr std::int64_t kPieceBytes = 32 << 10;  // of longer rows, which pays for a merge
constexpr std::int64_t kListPlaces = 128;       // a lane, up to which top-k keeps sorted lists
constexpr std::int64_t kMostListEntries = 128;
constexpr std::int64_t kMostStepsAcross = 4096;  // what three levels of running sums hold

std::int64_t run_length(const RowProblem& problem, int dim) { return problem.rows.empty() ? 1 : problem.rows[dim]; }

// The innermost dimension, unless it is too short to pay for a block and another is longer.
int choose_run_dim(const RowProblem& problem, std::int64_t lanes) {
  if (run_length(problem, 0) >= lanes || run_length(problem, 0) * problem.width >= 256) return 0;
  int best = 0;
  for (int d = 1; d < problem.rows.size() && problem.rows[best] < 4 * lanes; ++d) {
    if (problem.rows[d] > problem.rows[best]) best = d;
  }
  return best;
}

bool rows_lie_side_by_side(const RowProblem& problem, int dim) {
  const RowOperand& lead = problem.lead();
  return !problem.rows.empty() && lead.strides[dim] != 0 && std::abs(lead.strides[dim]) < std::abs(lead.axis_stride);
}

bool prefers_along(const RowProblem& problem, int dim, std::int64_t lanes) {
  const std::int64_t rows = run_length(problem, dim);
  if (rows < lanes && problem.width > rows) return true;
  return !rows_lie_side_by_side(problem, dim) && problem.width >= std::max<std::int64_t>(4 * lanes, 16);
}

// These do so little arithmetic that a separate pass to convert would double their time.
bool is_backward_in_halves(const RowProblem& problem) {
  const RowOperand& out = problem[kOut];
  const auto is_like_out = [&](Slot slot) {
    return problem[slot].dtype == out.dtype && problem[slot].axis_stride == 1;
  };
  return (problem.op == RowOp::softmax_backward || problem.op == RowOp::log_softmax_backward) && out &&
         size_of(out.dtype) == 2 && is_like_out(kFirst) && is_like_out(kSecond) && is_like_out(kOut);
}

Tiling cut(const RowProblem& problem, int dim, bool along, std::int64_t lanes, const PlanHints& hints) {
  const std::int64_t size = size_of(problem.accumulator);
  const std::int64_t width = std::max<std::int64_t>(problem.width, 1);
  const std::int64_t run = run_length(problem, dim);
  const std::int64_t least_rows = std::min(run, rows_lie_side_by_side(problem, dim) ? kRunBytes / size
                                                : along                             ? 1
                                                                                    : lanes);
  const bool is_resident = problem[kOut] && !problem[kStatesIn] && width * least_rows * size <= kResidentBytes;
  std::int64_t places = is_resident ? width : round_up(ceil_div(kPieceBytes / size, least_rows), lanes);
  if (hints.parts > 1) places = std::min(places, ceil_div(width, std::int64_t{hints.parts}));
  places = std::min({places, width, along ? width : kMostStepsAcross});

  std::int64_t rows = std::max(kTileBytes / size / places, least_rows);
  if (hints.rows > 0) rows = std::min(std::int64_t{hints.rows}, std::max(rows, lanes));
  rows = std::min({along ? rows : round_up(rows, lanes), kMostRows, run});
  return {.along = along,
          .run_dim = dim,
          .rows = static_cast<int>(rows),
          .places = static_cast<int>(places),
          .blocks = problem.rows.product() / run * ceil_div(run, rows),
          .pieces = ceil_div(width, places),
          .tile_bytes = rows * (places + 2) * size * 2,
          .forced_parts = hints.strategy == PlanHints::Strategy::split ? std::max(hints.parts, 2) : 0,
          .stored = problem.accumulator};
}

}  // namespace

Tiling tile_rows(const RowProblem& problem, VectorUnit unit, const PlanHints& hints) {
  const std::int64_t lanes = std::max(unit.bytes / size_of(problem.accumulator), 1);
  const int dim = choose_run_dim(problem, lanes);
  Tiling tiling =
      cut(problem, dim, hints.lanes > 0 ? hints.lanes > 1 : prefers_along(problem, dim, lanes), lanes, hints);
  if (tiling.along && unit.converts_halves && is_backward_in_halves(problem)) tiling.stored = problem[kOut].dtype;
  return tiling;
}

Tiling tile_selection(const RowProblem& problem, std::int64_t k, VectorUnit unit, const PlanHints& hints) {
  const std::int64_t lanes = std::max(unit.bytes / size_of(problem.accumulator), 1);
  const int dim = choose_run_dim(problem, lanes);
  // Sorted lists cost k steps a place, where a shortlist costs a few sorts a row.
  const bool lists_fit = k <= kMostListEntries && problem.width <= std::numeric_limits<std::int32_t>::max();
  const bool lists_pay = 2 * run_length(problem, dim) >= lanes &&
                         (problem.width <= kListPlaces * lanes || rows_lie_side_by_side(problem, dim));
  return cut(problem, dim, !lists_fit || (hints.lanes > 0 ? hints.lanes > 1 : !lists_pay), lanes, hints);
}

std::int64_t pieces_per_part(const Tiling& tiling) {
  if (tiling.pieces == 1) return 1;
  const std::int64_t threads = threads_for(tiling.blocks * tiling.pieces * tiling.tile_bytes);
  const bool is_even = tiling.blocks >= 4 * threads || tiling.blocks % threads == 0;
  if (is_even && tiling.forced_parts == 0) return tiling.pieces;
  const std::int64_t parts = tiling.forced_parts > 0 ? tiling.forced_parts : ceil_div(8 * threads, tiling.blocks);
  return static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(ceil_div(tiling.pieces, parts))));
}

std::string describe(const RowProblem& problem, const Tiling& tiling) {
  std::ostringstream text;
  text << problem.rows.product() << " rows of " << problem.width << ", " << problem.accumulator << " vectors "
       << (tiling.along ? "along" : "across") << " rows, " << tiling.blocks << " blocks of " << tiling.rows << " rows, "
       << tiling.pieces << " pieces of " << tiling.places << " places";
  return text.str();
}

}  // namespace sumexp::host
