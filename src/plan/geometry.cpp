#include "plan/geometry.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>

#include "core/layout.hpp"
#include "ops/row_ops.hpp"
#include "plan/kernel_form.hpp"
#include "plan/knob.hpp"

namespace sumexp::plan {
namespace {

using std::int64_t;

int log2_of(int64_t power) { return std::countr_zero(static_cast<std::uint64_t>(power)); }

// Shared memory for each place of a tile. A single long row shares nothing with others, and emits
// directly if not in place.
int place_bytes(const RowProblem& problem, bool single_row) {
  int bytes = 0;
  bool out_has_buffer = false;
  for (int slot = 0; slot < kOut; ++slot) {
    if (!problem.operands[slot]) continue;
    const bool varies =
        byte_stride(problem, slot, kAxis) != 0 && (single_row || byte_stride(problem, slot, kInner) != 0);
    if (varies) bytes += size_of(problem.operands[slot].dtype);
    out_has_buffer = out_has_buffer || (varies && can_share_buffer(problem, static_cast<Slot>(slot)));
  }
  if (problem[kOut] && !out_has_buffer && !single_row) bytes += size_of(problem[kOut].dtype);
  return std::max(bytes, 2);
}

bool has_adjacent_rows(const RowOperand& operand) {
  return operand.strides[0] != 0 && std::abs(operand.strides[0]) < std::abs(operand.axis_stride);
}

bool takes_columns(const RowProblem& problem) {
  // A broadcast input has no order of its own.
  const RowOperand& lead = problem.lead();
  const bool is_broadcast = lead.axis_stride == 0 || lead.strides[0] == 0;
  return problem.width > 1 && has_adjacent_rows(is_broadcast && problem[kOut] ? problem[kOut] : lead);
}

// Shared memory for what each row has one of.
int row_bytes(const RowProblem& problem) {
  int bytes = 0;
  for (int slot = kPlaceSlots; slot < kStagedSlots; ++slot) {
    if (problem.operands[slot] && problem.operands[slot].strides[0] != 0)
      bytes += size_of(problem.operands[slot].dtype);
  }
  return bytes;
}

bool has_few_row_dimensions(const RowProblem& problem) {
  return problem.rows.size() < kTileDims && problem.rows.product() <= std::numeric_limits<int>::max();
}

Kernel choose_kernel(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints) {
  const KernelForm form = form_of(problem);
  const int64_t direct_places = int64_t{limits.multiprocessors} * knob("DIRECT", 8) << 10;
  if (!hints.as_large && problem.width * problem.rows.product() <= direct_places && form.needs_only(kSpans) &&
      has_few_row_dimensions(problem)) {
    return Kernel::direct;
  }
  const bool is_whole = hints.lanes <= 1 && hints.strategy <= Strategy::block && !problem[kStatesIn];
  return problem.width > 0 && problem.width <= knob("NARROW", kMostHeld) &&
                 form.needs_only(problem.op == RowOp::softmax ? kAnyMasks : kPlain) &&
                 form.accumulator == DType::float32 && is_whole
             ? Kernel::narrow
             : Kernel::lanes;
}

// Sets the thread map, and the tile's rows to at most `rows`.
void arrange(Geometry& geometry, const RowProblem& problem, int64_t threads, int64_t lanes, int64_t rows) {
  ThreadMap& map = geometry.map;
  map.threads = static_cast<int>(threads);
  map.lane_bits = log2_of(lanes);
  map.lane_shift = geometry.columns ? log2_of(threads / lanes) : 0;
  map.warp_lane_bits = std::clamp(log2_of(kWarp) - map.lane_shift, 0, map.lane_bits);
  // Warps and blocks exchange states only once.
  if (map.warp_lane_bits < map.lane_bits || geometry.strategy == Strategy::cluster ||
      geometry.kernel == Kernel::direct) {
    rows = std::min<int64_t>(rows, map.slots());
  }
  geometry.extents[kInner] = static_cast<int>(std::min(rows, extent_of(problem, kInner)));
  geometry.extents[kOuter] = static_cast<int>(std::min(rows / geometry.extents[kInner], extent_of(problem, kOuter)));
}

// Chooses in turn: the fewest rows a tile, the strategy and its parts, and then the threads.
class Chooser {
 public:
  Chooser(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints, int shrink)
      : problem_(problem),
        limits_(limits),
        hints_(hints),
        width_(std::max<int64_t>(problem.width, 1)),
        rows_(problem.rows.product()),
        tile_rows_(extent_of(problem, kInner) * extent_of(problem, kOuter)),
        element_bytes_(size_of(problem.lead().dtype)),
        most_bytes_(std::max((limits.shared_bytes_per_block / 2 - (4 << 10)) >> shrink, 64)) {
    geometry_.kernel = choose_kernel(problem, limits, hints);
    geometry_.columns = takes_columns(problem);
    place_bytes_ = place_bytes(problem, !geometry_.columns && width_ >= kLongRow);
    // A small problem is spread thinly, so that it keeps every multiprocessor busy.
    const int64_t busy_threads = int64_t{limits.multiprocessors} * knob("BUSY", 256);
    share_ = hints.as_large ? full_share()
                            : std::clamp<int64_t>(width_ * rows_ / busy_threads, knob("LEAST_SHARE", 8), full_share());
    if (is_direct() && share_ > 8) share_ = round_up<int64_t>(share_, 8);
    least_rows_ = geometry_.columns ? least_columns() : 1;
    // An operand in another order than the lead needs rows enough to use the sectors that it reads.
    for (int slot = 0; slot < kPlaceSlots && !geometry_.columns; ++slot) {
      const RowOperand& operand = problem.operands[slot];
      if (!has_adjacent_rows(operand)) continue;
      least_rows_ = std::max(least_rows_, std::min<int64_t>(extent_of(problem, kInner), 64 / size_of(operand.dtype)));
    }
  }

  Geometry choose() {
    choose_parts();
    choose_threads();
    return geometry_;
  }

 private:
  static constexpr int64_t kLongRow = 4096;
  static constexpr int64_t kFewestThreads = 128;

  [[nodiscard]] bool is_direct() const { return geometry_.kernel == Kernel::direct; }

  // A thread's set-up and merges cost as much as 40 places, which speaks for a large share. But the longer a tile
  // takes, the longer memory idles at a launch's start and end. So the share is small where instructions are to spare.
  [[nodiscard]] int64_t full_share() const {
    if (is_direct()) return knob("DIRECT_SHARE", 16);
    const bool emits_only = problem_[kOut] && !problem_[kTarget] && form_of(problem_).features == kPlain;
    const bool merges_little = width_ <= (geometry_.columns ? 256 : element_bytes_ >= 4 ? 65536 : 8192);
    const bool is_light = emits_only && merges_little && place_bytes_ == element_bytes_ && element_bytes_ < 8;
    const int bytes = is_light ? 128 : problem_[kOut] || width_ < kLongRow ? 256 : 512;
    return std::clamp(bytes * knob("SHARE4", 4) / 4 / place_bytes_, 8, 256);
  }

  // Runs of 128 bytes suit memory best. Narrower ones keep a tall tile on chip.
  [[nodiscard]] int64_t least_columns() const {
    const int64_t blocks = limits_.has_sm90_features ? kMaxCluster : 1;
    const int64_t roomy = blocks * std::min<int64_t>(knob("COLUMN_BLOCK", 16) << 10, most_bytes_);
    // An unaligned run touches one more sector, which matters less in a longer one.
    const bool is_odd = problem_.lead().axis_stride * element_bytes_ % kChunkBytes != 0;
    int64_t columns = std::max(knob("RUN_BYTES", is_odd ? 256 : 128) / element_bytes_, 1);
    const int64_t column_bytes = width_ * place_bytes_;
    if (is_direct() ? width_ > kMostHeld * kMaxThreads / columns
                    : columns * column_bytes > roomy && columns / 2 * column_bytes <= blocks * most_bytes_) {
      columns /= 2;
    }
    // Whole rows of a narrow array are one run, however odd their length.
    const int64_t inner = extent_of(problem_, kInner);
    if (inner < 2 * columns && (inner <= columns || inner * element_bytes_ % 32 != 0)) columns = inner;
    if (hints_.rows > 0) columns = std::min<int64_t>(hints_.rows, inner);
    return std::clamp<int64_t>(
        columns, 1, std::min<int64_t>(kFewestThreads, std::max<int64_t>(most_bytes_ / 16 / place_bytes_, 1)));
  }

  [[nodiscard]] Strategy preferred_strategy(int64_t wanted_parts) const {
    if (problem_[kStatesIn]) return Strategy::split;
    if (wanted_parts == 1) return Strategy::block;
    // A cluster lies within one group of multiprocessors, so a few large ones leave most of the GPU idle.
    const bool is_underused = ceil_div(rows_, least_rows_) * kMaxCluster < limits_.multiprocessors / 2;
    if (is_underused && wanted_parts > 2 * kMaxCluster) return Strategy::split;
    // With nothing to emit, blocks gain little by waiting for each other.
    if (!problem_[kOut] && wanted_parts > (is_direct() ? kMaxCluster : 4)) return Strategy::split;
    return limits_.has_sm90_features ? Strategy::cluster : problem_[kOut] ? Strategy::block : Strategy::split;
  }

  // Keeps the partial states under 1% of the input plus 4 MB, with room for the merged ones.
  [[nodiscard]] int64_t most_split_parts() const {
    const int64_t state_bytes = int64_t{ops::state_fields(problem_.op)} * size_of(problem_.accumulator);
    return std::max<int64_t>((width_ * element_bytes_ / 101 + (4 << 20) / rows_) / state_bytes - 1, 1);
  }

  void choose_parts() {
    const int64_t slots = power_above(least_rows_);
    const int64_t most_places = is_direct() ? kMostHeld * kMaxThreads / slots
                                            : std::max<int64_t>(most_bytes_ / (least_rows_ * place_bytes_), 1);
    const int64_t fewest_parts = ceil_div(width_, most_places);
    const int64_t wanted_places =
        std::max<int64_t>(share_ * knob("PART_THREADS", problem_[kOut] || is_direct() ? 128 : 64) / slots, 1);
    // One block takes a somewhat longer row sooner than two do.
    const bool is_whole =
        geometry_.kernel == Kernel::narrow || width_ <= wanted_places * knob("BLOCK_SLACK", is_direct() ? 8 : 5) / 4;
    int64_t parts = is_whole ? 1 : ceil_div(width_, wanted_places);

    Strategy strategy =
        hints_.strategy == Strategy::automatic || problem_[kStatesIn] ? preferred_strategy(parts) : hints_.strategy;
    if (strategy == Strategy::block && fewest_parts > 1) strategy = Strategy::cluster;
    if (strategy == Strategy::cluster && (!limits_.has_sm90_features || fewest_parts > kMaxCluster)) {
      strategy = Strategy::split;
    }
    if (hints_.strategy != Strategy::automatic) parts = std::max<int64_t>(parts, 2);
    // Other sizes of cluster leave more of a group of multiprocessors unused.
    if (strategy == Strategy::cluster) parts = std::max<int64_t>(power_above(parts * 3 / 4), 2);
    if (strategy == Strategy::split && hints_.parts == 0) {
      const int64_t most_parts = most_split_parts();
      if (fewest_parts > most_parts && least_rows_ > 1) {
        least_rows_ = power_above(least_rows_) / 2;
        return choose_parts();
      }
      parts = std::min(parts, most_parts);
    }
    if (hints_.parts > 0) parts = hints_.parts;
    if (strategy == Strategy::cluster) parts = std::min<int64_t>(parts, kMaxCluster);
    parts = strategy == Strategy::block ? 1 : std::max(parts, fewest_parts);

    // Parts start on a cache line if their rows do.
    const int64_t alignment = geometry_.columns || width_ / parts < 256 ? 8 : 64;
    const int64_t places = std::min(round_up(ceil_div(width_, parts), alignment), width_);
    geometry_.extents[kAxis] = static_cast<int>(std::min(places, problem_.width));
    geometry_.parts = ceil_div(width_, places);
    geometry_.strategy = geometry_.parts == 1 ? Strategy::block : strategy;
  }

  void choose_threads() {
    // A running sum stays accurate over 256 places, since it takes them in packs.
    const int64_t most_share = geometry_.kernel == Kernel::lanes ? 256 : kMostHeld;
    const int64_t places = std::max(geometry_.extents[kAxis], 1);
    const int64_t least_slots = power_above(least_rows_);
    const int64_t most_lanes = kMaxThreads / least_slots;
    int64_t lanes = hints_.lanes > 0
                        ? power_above(hints_.lanes)
                        : power_above(is_direct() ? ceil_div(places, share_) : ceil_div(places * 4, share_ * 5));
    lanes = std::min(std::max(lanes, power_above(ceil_div(places, most_share))), most_lanes);

    if (geometry_.kernel == Kernel::narrow) lanes = 1;

    int64_t threads = hints_.threads > 0 ? power_above(hints_.threads) : knob("THREADS", kFewestThreads);
    if (hints_.threads == 0 && places >= kLongRow) threads = lanes * least_slots;
    threads = std::min(threads, lanes * power_above(tile_rows_));
    threads = std::clamp<int64_t>(std::max(threads, lanes * least_slots), kWarp,
                                  geometry_.kernel == Kernel::narrow ? kMaxNarrowThreads : kMaxThreads);
    const int64_t slots = threads / lanes;
    const int64_t most_rows = is_direct() ? slots : std::max(most_bytes_ / (places * place_bytes_), least_rows_);
    int64_t rows =
        slots * std::max<int64_t>(share_ * lanes * place_bytes_ / (places * place_bytes_ + row_bytes(problem_)), 1);
    if (hints_.rows > 0) rows = hints_.rows;
    arrange(geometry_, problem_, threads, lanes, std::min(rows, most_rows));
  }

  const RowProblem& problem_;
  const DeviceLimits& limits_;
  const PlanHints& hints_;
  int64_t width_;
  int64_t rows_;
  int64_t tile_rows_;  // the most that one tile could span
  int element_bytes_;
  int64_t most_bytes_;  // a tile, so that two blocks fit a multiprocessor
  int place_bytes_ = 0;
  int64_t share_ = 0;  // places a thread
  int64_t least_rows_ = 1;
  Geometry geometry_;
};

}  // namespace

std::int64_t extent_of(const RowProblem& problem, int dim) {
  return dim == kAxis ? problem.width : dim <= problem.rows.size() ? problem.rows[dim - 1] : 1;
}

std::int64_t byte_stride(const RowProblem& problem, int slot, int dim) {
  const RowOperand& operand = problem.operands[slot];
  return (dim == kAxis ? operand.axis_stride : operand.strides[dim - 1]) *
         (slot == kQuery ? 1 : size_of(operand.dtype));
}

bool can_share_buffer(const RowProblem& problem, Slot input) {
  const RowOperand& out = problem[kOut];
  if (!out || size_of(problem[input].dtype) != size_of(out.dtype)) return false;
  auto difference = reinterpret_cast<std::intptr_t>(out.data) - reinterpret_cast<std::intptr_t>(problem[input].data);
  for (int dim = 0; dim <= problem.rows.size(); ++dim) {
    difference |= byte_stride(problem, kOut, dim) - byte_stride(problem, input, dim);
  }
  return difference % kChunkBytes == 0;
}

Geometry choose_geometry(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints, int shrink) {
  return Chooser(problem, limits, hints, shrink).choose();
}

Geometry whole_row_geometry(const RowProblem& problem, std::int64_t lanes) {
  Geometry geometry;
  const int64_t threads = std::max<int64_t>(lanes, 128);
  arrange(geometry, problem, threads, lanes, threads / lanes);
  return geometry;
}

Geometry merge_geometry(const RowProblem& problem, std::int64_t count) {
  const int64_t kStatesALane = knob("STATES_LANE", 2);
  constexpr int64_t kMostStatesALane = 16;
  const int64_t lanes = std::min<int64_t>(power_above(ceil_div(count, kStatesALane)), kMaxThreads);
  Geometry geometry = whole_row_geometry(problem, lanes);
  if (has_few_row_dimensions(problem)) geometry.kernel = Kernel::direct;
  geometry.extents[kAxis] = static_cast<int>(std::min(count, lanes * kMostStatesALane));
  geometry.parts = ceil_div<int64_t>(count, geometry.extents[kAxis]);
  return geometry;
}

}  // namespace sumexp::plan
