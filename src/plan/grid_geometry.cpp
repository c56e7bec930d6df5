#include "plan/grid_geometry.hpp"

#include <algorithm>
#include <climits>

#include "core/layout.hpp"
#include "plan/kernel_form.hpp"
#include "plan/tile_shape.hpp"

namespace sumexp::plan {
namespace {

using std::int64_t;

constexpr int64_t kFewParts = 96;

// Shared memory for one place of each of a tile's rows. Runs that are not adjacent in memory are padded.
int64_t pitch_of(const RowProblem& problem, int64_t rows) {
  constexpr int kPadding = 24;
  const RowOperand& lead = problem.lead();
  const int element_bytes = size_of(lead.dtype);
  const int64_t run = rows * element_bytes;
  const bool is_dense = !takes_columns(problem) || lead.axis_stride == rows;
  const bool is_aligned = (lead.axis_stride * element_bytes | run) % kChunkBytes == 0;
  return ceil_div<int64_t>((is_dense || is_aligned ? run : run + kPadding) * place_bytes(problem), element_bytes);
}

// With tiles of so many rows and about so many threads, and at most `most_parts` of them to a row.
std::optional<Geometry> arrange(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints,
                                int64_t rows, int64_t wanted_threads, int64_t most_parts) {
  constexpr int64_t kMostResident = 8;
  constexpr int64_t kLeastShare = 16;
  constexpr int kMostThreads = most_threads(Kernel::resident);
  // Those who merge a tile's rows for all its parts know only one scale.
  if (rows > kMostThreads || (rows > 1 && problem[kTemperature])) return {};
  if (hints.threads > 0) wanted_threads = hints.threads;
  const int64_t lanes = power_below(std::clamp<int64_t>(wanted_threads * 4 / 3, kWarp, kMostThreads) / rows);
  const int64_t threads = round_up<int64_t>(lanes * rows, kWarp);
  const int accumulator_bytes = size_of(problem.accumulator);
  const int64_t resident = std::min(resident_threads(Kernel::resident, accumulator_bytes) / threads, kMostResident);
  const int64_t blocks =
      std::min<int64_t>(resident * grid_multiprocessors(limits), hints.blocks > 0 ? hints.blocks : INT_MAX);

  const int64_t states = rows + (lanes > 1 && rows > 1 ? threads : 0);
  const int64_t spare_bytes = 3 * kHeaderBytes + states * ops::state_fields(problem.op) * accumulator_bytes +
                              rows * (row_bytes(problem) + kRangeBytes);
  const int64_t tile_bytes =
      std::min<int64_t>(limits.shared_bytes_per_multiprocessor / resident, limits.shared_bytes_per_block) - spare_bytes;
  const int64_t alignment = rows > 1 || problem.width < kLongRow ? 8 : 64;
  const int64_t most_places =
      std::min(tile_bytes / pitch_of(problem, rows), lanes * kMostShare) / alignment * alignment;
  if (most_places <= 0) return {};
  // Some blocks should move memory while others merge.
  most_parts = hints.strategy == Strategy::grid ? blocks : std::min(most_parts, blocks / 2);
  const int64_t fewest_parts = std::max<int64_t>(ceil_div(problem.width, most_places), 2);
  if (fewest_parts > most_parts) return {};

  // As many parts as fill the last turn too.
  const int64_t inner = extent_of(problem, kInner);
  const int64_t tiles_across = ceil_div(inner, rows) * (problem.rows.product() / inner);
  const int64_t filling = std::min(
      {round_up(tiles_across * fewest_parts, blocks) / tiles_across, problem.width / (kLeastShare * lanes), kFewParts});
  const int64_t parts = std::clamp<int64_t>(hints.parts > 0 ? hints.parts : filling, fewest_parts, most_parts);
  const int64_t places = round_up(ceil_div(problem.width, parts), alignment);
  if (places >= problem.width) return {};

  Geometry geometry{Strategy::grid, Kernel::resident, takes_columns(problem), {}};
  geometry.extents[kAxis] = static_cast<int>(places);
  geometry.parts = ceil_div(problem.width, places);
  geometry.arrange(problem, rows, lanes, rows);
  return geometry;
}

}  // namespace

int grid_multiprocessors(const DeviceLimits& limits) { return limits.multiprocessors - limits.multiprocessors / 4; }

bool can_be_resident(const RowProblem& problem) {
  return problem[kOut] && !problem[kStatesIn] && !problem[kStatesOut] &&
         form_of(problem).suits(Kernel::resident, problem.op);
}

// Each part makes a row's merge take longer, until reading the row twice is as quick. That comes sooner if some parts
// are hidden, since their blocks only wait.
std::optional<Geometry> grid_geometry(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints) {
  if (!limits.runs_grids_at_once || !can_be_resident(problem) || problem.width == 0) return {};
  const int element_bytes = size_of(problem.lead().dtype);
  if (!takes_columns(problem)) {
    const int64_t rows = least_rows(problem);
    const int64_t most_parts = element_bytes == 8 ? kFewParts / 2 : kFewParts;
    const std::optional<Geometry> small = arrange(problem, limits, hints, rows, kUsualThreads, most_parts);
    if (small || problem[kLengths] || problem.settings.causal) return small;
    return arrange(problem, limits, hints, rows, 2 * kUsualThreads, element_bytes == 4 ? 2 * most_parts : most_parts);
  }
  // Whole rows of memory make one run, and share no sector with another tile.
  const int64_t threads = element_bytes == 8 ? kUsualThreads : 192;
  const int64_t most_parts = element_bytes == 4 ? kFewParts : kFewParts / 2;
  if (auto whole = arrange(problem, limits, hints, extent_of(problem, kInner), threads, most_parts)) return whole;
  return arrange(problem, limits, hints, even_rows(problem, 256 / element_bytes), threads, kFewParts / 2);
}

}  // namespace sumexp::plan
