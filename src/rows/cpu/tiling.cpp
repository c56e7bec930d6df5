#include "rows/cpu/tiling.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>
#include <sstream>

#include "core/layout.hpp"
#include "runtime/cpu/threads.hpp"

namespace sumexp::host {
namespace {

constexpr std::int64_t kTileBytes = 16 << 10;       // of all inputs, so that a tile's passes stay in the first cache
constexpr std::int64_t kResidentBytes = 256 << 10;  // up to here whole rows stay in the second, and keep their weights
constexpr std::int64_t kPieceBytes = 32 << 10;      // of longer rows, which pays for a merge
constexpr std::int64_t kCachedBytes = 2 << 20;      // of work a thread, which a second pass still finds nearby
constexpr std::int64_t kRunBytes = 1024;            // of neighbouring rows, below which strided reads waste bandwidth
constexpr std::int64_t kWholeRunBytes = 4096;       // of neighbouring rows, up to which a piece takes them all
constexpr std::int64_t kCrossedRows = 32;           // where only some operands have their rows side by side
constexpr std::int64_t kFewestPlaces = 16;          // of a piece
constexpr std::int64_t kMostRows = 1024;
constexpr std::int64_t kListPlaces = 128;  // a lane, up to which top-k keeps sorted lists
constexpr std::int64_t kMostListEntries = 128;
constexpr std::int64_t kMostStepsAcross = 4096;  // what three levels of running sums hold

std::int64_t run_length(const RowProblem& problem, int dim) { return problem.rows.empty() ? 1 : problem.rows[dim]; }

bool rows_lie_side_by_side(const RowOperand& operand, int dim) {
  return operand.strides[dim] != 0 && std::abs(operand.strides[dim]) < std::abs(operand.axis_stride);
}

// The innermost dimension, unless it is too short to pay for a block and another is longer.
int choose_run_dim(const RowProblem& problem, std::int64_t lanes) {
  if (run_length(problem, 0) >= lanes || run_length(problem, 0) * problem.width >= 256) return 0;
  int best = 0;
  for (int d = 1; d < problem.rows.size() && problem.rows[best] < 4 * lanes; ++d) {
    if (problem.rows[d] > problem.rows[best]) best = d;
  }
  return best;
}

bool prefers_along(const RowProblem& problem, int dim, std::int64_t lanes) {
  const std::int64_t rows = run_length(problem, dim);
  if (rows < lanes && problem.width > rows) return true;
  // A backward pass would have three operands to transpose, and has no peaks to find.
  const std::int64_t least_width = is_backward(problem.op) ? 2 * lanes : 4 * lanes;
  return !rows_lie_side_by_side(problem.lead(), dim) && problem.width >= std::max<std::int64_t>(least_width, 16);
}

// These do so little arithmetic that a separate pass to convert would double their time.
bool is_backward_in_halves(const RowProblem& problem, const Tiling& tiling) {
  const RowOperand& out = problem[kOut];
  const auto is_like_out = [&](Slot slot) {
    const RowOperand& operand = problem[slot];
    return operand.dtype == out.dtype && (tiling.along ? operand.axis_stride : operand.strides[tiling.run_dim]) == 1;
  };
  return is_backward(problem.op) && out && size_of(out.dtype) == 2 && is_like_out(kFirst) && is_like_out(kSecond) &&
         is_like_out(kOut);
}

int inputs_of(const RowProblem& problem) {
  int count = 0;
  for (const Slot slot : {kScores, kFirst, kSecond, kBias}) count += problem[slot] ? 1 : 0;
  return std::max(count, 1);
}

// Of a block, so that it reads whole cache lines of every operand.
std::int64_t fewest_rows(const RowProblem& problem, int dim, std::int64_t otherwise) {
  if (rows_lie_side_by_side(problem.lead(), dim)) return kRunBytes / size_of(problem.accumulator);
  const auto is_crossed = [&](const RowOperand& operand) { return rows_lie_side_by_side(operand, dim); };
  if (std::none_of(problem.operands.begin(), problem.operands.begin() + kPlaceSlots, is_crossed)) return otherwise;
  const std::int64_t run = run_length(problem, dim);
  return ceil_div(run, std::max<std::int64_t>(run / kCrossedRows, 1));  // leaves no thin block at the end
}

Tiling cut(const RowProblem& problem, int dim, bool along, std::int64_t lanes, const PlanHints& hints,
           std::int64_t most_rows = kMostRows) {
  const std::int64_t size = size_of(problem.accumulator);
  const std::int64_t width = std::max<std::int64_t>(problem.width, 1);
  const std::int64_t run = run_length(problem, dim);
  std::int64_t least_rows = std::min(run, fewest_rows(problem, dim, along ? 1 : lanes));
  const bool is_resident = problem[kOut] && !problem[kStatesIn] && width * least_rows * size <= kResidentBytes;
  // A piece of all neighbouring rows may be one stretch of memory, which is read fastest.
  const bool is_side_by_side = !along && rows_lie_side_by_side(problem.lead(), dim);
  if (!is_resident && is_side_by_side && run * size <= kWholeRunBytes) least_rows = run;
  least_rows = std::min(least_rows, most_rows);
  std::int64_t places = is_resident ? width : round_up(ceil_div(kPieceBytes / size, least_rows), kFewestPlaces);
  if (hints.parts > 1) places = std::min(places, ceil_div(width, std::int64_t{hints.parts}));
  places = std::min({places, width, along ? width : kMostStepsAcross});

  std::int64_t rows = std::max(kTileBytes / inputs_of(problem) / size / places, least_rows);
  if (!along && rows > 4 * lanes && rows < run) rows -= rows % (4 * lanes);  // whole batches
  if (hints.rows > 0) rows = std::min(std::int64_t{hints.rows}, std::max(rows, lanes));
  rows = std::min({along ? rows : round_up(rows, lanes), most_rows, run});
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
  if (unit.converts_halves && problem.accumulator == DType::float32 && is_backward_in_halves(problem, tiling))
    tiling.stored = problem[kOut].dtype;
  return tiling;
}

Tiling tile_selection(const RowProblem& problem, std::int64_t k, VectorUnit unit, const PlanHints& hints) {
  const std::int64_t lanes = std::max(unit.bytes / size_of(problem.accumulator), 1);
  const int dim = choose_run_dim(problem, lanes);
  // Sorted lists cost k steps a place, where a shortlist costs a few sorts a row.
  const bool lists_fit = k <= kMostListEntries && problem.width <= std::numeric_limits<std::int32_t>::max();
  const bool lists_pay = 2 * run_length(problem, dim) >= lanes &&
                         (problem.width <= kListPlaces * lanes || rows_lie_side_by_side(problem.lead(), dim));
  const bool along = !lists_fit || (hints.lanes > 0 ? hints.lanes > 1 : !lists_pay);
  // Threads do not share a block's sorted lists, so there have to be several blocks.
  const std::int64_t wide = kRunBytes / size_of(problem.accumulator);
  const bool has_many_rows = problem.rows.product() > std::min(wide, run_length(problem, dim));
  return cut(problem, dim, along, lanes, hints, along ? kMostRows : has_many_rows ? wide : wide / 4);
}

Sharing share_rows(const Tiling& tiling, int parts_per_thread) {
  if (tiling.pieces == 1) return {1, 1};
  const std::int64_t block_bytes = tiling.pieces * tiling.tile_bytes;
  const std::int64_t threads = threads_for(tiling.blocks * block_bytes);
  const bool is_even = tiling.blocks >= 4 * threads || tiling.blocks % threads == 0;
  if (is_even && tiling.forced_parts == 0) return {tiling.pieces, 1};
  const std::int64_t blocks = std::clamp<std::int64_t>(threads * kCachedBytes / block_bytes, 1, tiling.blocks);
  const std::int64_t parts =
      tiling.forced_parts > 0 ? tiling.forced_parts : ceil_div(parts_per_thread * threads, blocks);
  return {static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(ceil_div(tiling.pieces, parts)))),
          blocks};
}

std::string describe(const RowProblem& problem, const Tiling& tiling) {
  std::ostringstream text;
  text << problem.rows.product() << " rows of " << problem.width << ", " << problem.accumulator << " vectors "
       << (tiling.along ? "along" : "across") << " rows, " << tiling.blocks << " blocks of " << tiling.rows << " rows, "
       << tiling.pieces << " pieces of " << tiling.places << " places";
  return text.str();
}

}  // namespace sumexp::host
