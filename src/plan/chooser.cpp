#include "plan/chooser.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/layout.hpp"
#include "ops/row_ops.hpp"
#include "plan/kernel_form.hpp"

namespace sumexp::plan {
namespace {

using std::int64_t;

constexpr int64_t kLongRow = 4096;       // from here on, a tile has only one
constexpr int64_t kBusyThreads = 256;    // a multiprocessor, that a small problem is spread over
constexpr int64_t kLeastShare = 8;       // places a thread
constexpr int64_t kMostShare = 256;      // over which a running sum of packs stays accurate
constexpr int64_t kDirectPlaces = 8192;  // a multiprocessor, up to which latency counts more than instructions

bool has_adjacent_rows(const RowOperand& operand) {
  return operand.strides[0] != 0 && std::abs(operand.strides[0]) < std::abs(operand.axis_stride);
}

bool takes_columns(const RowProblem& problem) {
  // A broadcast input has no order of its own.
  const RowOperand& lead = problem.lead();
  const bool is_broadcast = lead.axis_stride == 0 || lead.strides[0] == 0;
  return problem.width > 1 && has_adjacent_rows(is_broadcast && problem[kOut] ? problem[kOut] : lead);
}

// Shared memory for each place of a tile. A single row shares nothing with others, and needs no buffer for kOut.
int place_bytes(const RowProblem& problem, bool single_row) {
  int bytes = 0;
  bool out_has_buffer = single_row;
  for (int slot = 0; slot < kOut; ++slot) {
    const RowOperand& operand = problem.operands[slot];
    if (!operand || operand.axis_stride == 0 || (!single_row && operand.strides[0] == 0)) continue;
    bytes += size_of(operand.dtype);
    out_has_buffer = out_has_buffer || can_share_buffer(problem, static_cast<Slot>(slot));
  }
  if (problem[kOut] && !out_has_buffer) bytes += size_of(problem[kOut].dtype);
  return std::max(bytes, 2);
}

// And for what each row has one of.
int row_bytes(const RowProblem& problem) {
  int bytes = 0;
  for (int slot = kPlaceSlots; slot < kStagedSlots; ++slot) {
    const RowOperand& operand = problem.operands[slot];
    if (operand && operand.strides[0] != 0) bytes += size_of(operand.dtype);
  }
  return bytes;
}

// Chooses in turn: the kernel, a thread's share, the fewest rows a tile, the strategy and its parts, and the threads.
class Chooser {
 public:
  Chooser(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints, int shrink)
      : problem_(problem),
        limits_(limits),
        hints_(hints),
        largest_cluster_(limits.has_sm90_features ? limits.largest_cluster : 1),
        form_(form_of(problem)),
        width_(std::max<int64_t>(problem.width, 1)),
        rows_(problem.rows.product()),
        element_bytes_(size_of(problem.lead().dtype)),
        state_bytes_(ops::state_fields(problem.op) * size_of(problem.accumulator)),
        most_bytes_(std::max((limits.shared_bytes_per_block / 2 - (4 << 10)) >> shrink, 64)) {
    geometry_.kernel = choose_kernel();
    geometry_.columns = takes_columns(problem);
    place_bytes_ = place_bytes(problem, !geometry_.columns && width_ >= kLongRow);
    const int64_t spread_share = hints.as_large ? kMostShare : width_ * rows_ / (limits.multiprocessors * kBusyThreads);
    share_ = std::clamp(spread_share, kLeastShare, full_share());
    if (is_direct()) share_ = round_up(share_, kLeastShare);
    least_rows_ = std::clamp<int64_t>(geometry_.columns ? least_columns() : least_rows(), 1,
                                      std::clamp<int64_t>(most_bytes_ / 16 / place_bytes_, 1, kUsualThreads));
    choose_parts();
    choose_threads();
  }

  [[nodiscard]] const Geometry& geometry() const { return geometry_; }

 private:
  [[nodiscard]] bool is_direct() const { return geometry_.kernel == Kernel::direct; }
  [[nodiscard]] bool is_narrow() const { return geometry_.kernel == Kernel::narrow; }
  [[nodiscard]] bool emits() const { return static_cast<bool>(problem_[kOut]); }

  [[nodiscard]] Kernel choose_kernel() const {
    const bool is_small = !hints_.as_large && width_ * rows_ <= limits_.multiprocessors * kDirectPlaces;
    if (is_small && form_.needs_only(kSpans) && has_few_row_dimensions(problem_)) return Kernel::direct;
    const bool is_held = problem_.width > 0 && problem_.width <= kMostHeld && form_.accumulator == DType::float32;
    const bool is_whole = hints_.lanes <= 1 && hints_.strategy <= Strategy::block && !problem_[kStatesIn];
    const bool is_compiled = form_.needs_only(problem_.op == RowOp::softmax ? kAnyMasks : kPlain);
    return is_held && is_whole && is_compiled ? Kernel::narrow : Kernel::lanes;
  }

  // A thread's set-up and merges cost as much as 40 places, which speaks for a large share. But the longer a tile
  // takes, the longer memory idles at a launch's start and end. So the share is small where instructions are to spare.
  [[nodiscard]] int64_t full_share() const {
    if (is_direct()) return 2 * kLeastShare;
    const bool is_plain = emits() && !problem_[kTarget] && form_.features == kPlain && place_bytes_ == element_bytes_;
    const bool is_thin = geometry_.columns && extent_of(problem_, kInner) * element_bytes_ <= 32 && element_bytes_ == 4;
    const bool merges_little = is_thin || width_ <= (geometry_.columns ? 256 : element_bytes_ == 4 ? 65536 : 8192);
    const bool reads_long_rows = !emits() && !geometry_.columns && width_ >= (problem_[kTarget] ? 512 : kLongRow);
    const int bytes = is_plain && merges_little && element_bytes_ < 8 ? 128 : reads_long_rows ? 512 : 256;
    return std::clamp<int64_t>(bytes / place_bytes_, kLeastShare, kMostShare);
  }

  // All the rows of a narrow array make one run, however odd their length.
  [[nodiscard]] int64_t whole_if_near(int64_t rows) const {
    const int64_t inner = extent_of(problem_, kInner);
    return inner <= rows || (inner < 2 * rows && inner * element_bytes_ % 32 != 0) ? inner : rows;
  }

  // Column tiles also hold each other's states, and need a third block a multiprocessor to hide the wait for them.
  [[nodiscard]] bool fits_a_cluster(int64_t rows) const {
    const int64_t bytes =
        width_ * rows * place_bytes_ / largest_cluster_ + largest_cluster_ * power_above(rows) * state_bytes_;
    return limits_.has_sm90_features && bytes <= (rows == 1 ? most_bytes_ : most_bytes_ * 3 / 4);
  }

  // Runs of 128 bytes suit memory best, or twice that if they are unaligned. Half as much keeps a tall tile on chip.
  [[nodiscard]] int64_t least_columns() const {
    if (hints_.rows > 0) return std::min<int64_t>(hints_.rows, extent_of(problem_, kInner));
    constexpr int64_t kRoomyBytes = 256 << 10;
    const bool is_odd = problem_.lead().axis_stride * element_bytes_ % kChunkBytes != 0;
    const int64_t columns = (is_odd ? 256 : 128) / element_bytes_;
    const int64_t bytes = columns * width_ * place_bytes_;
    const bool narrows = is_direct() ? width_ * columns > int64_t{kMostHeld} * kMaxThreads
                         : limits_.has_sm90_features
                             ? bytes > kRoomyBytes && emits() && fits_a_cluster(whole_if_near(columns / 2))
                             : bytes > most_bytes_ && bytes / 2 <= most_bytes_;
    return whole_if_near(narrows ? columns / 2 : columns);
  }

  // An operand in another order than the lead needs rows enough to use the sectors that it reads.
  [[nodiscard]] int64_t least_rows() const {
    int64_t rows = 1;
    for (int slot = 0; slot < kPlaceSlots; ++slot) {
      const RowOperand& operand = problem_.operands[slot];
      if (has_adjacent_rows(operand)) rows = std::max(rows, whole_if_near(64 / size_of(operand.dtype)));
    }
    return rows;
  }

  // How many blocks would share a row if nothing limited them.
  [[nodiscard]] int64_t wanted_parts() const {
    const int64_t slots = power_above(least_rows_);
    // Fewer, larger blocks make the cheaper launch that finds a stored gradient right.
    const int64_t usual = is_direct() || least_rows_ > 1 ? kUsualThreads
                          : !emits()                     ? 64
                          : problem_[kTarget]            ? 256
                                                         : kUsualThreads;
    const int64_t places = std::max<int64_t>(share_ * std::max(usual, 2 * slots) / least_rows_, 1);
    // One block takes a somewhat longer row sooner than two do.
    return is_narrow() || width_ <= (is_direct() ? 2 * places : places * 5 / 4) ? 1 : ceil_div(width_, places);
  }

  [[nodiscard]] Strategy preferred_strategy(int64_t parts) const {
    if (parts == 1) return Strategy::block;
    if (!limits_.has_sm90_features) return emits() ? Strategy::block : Strategy::split;
    // A cluster lies within one group of multiprocessors, so a few large ones leave most of the GPU idle.
    const bool is_underused = ceil_div(rows_, least_rows_) * largest_cluster_ < limits_.multiprocessors / 2;
    // With nothing to emit, blocks gain little by waiting for each other.
    const int64_t most_parts = emits()       ? (is_underused ? 2 * largest_cluster_ : parts)
                               : is_direct() ? largest_cluster_
                                             : 4;
    return parts <= most_parts && (is_direct() || fits_a_cluster(least_rows_)) ? Strategy::cluster : Strategy::split;
  }

  // Keeps the partial states under 1% of the input plus 4 MB, with room for the merged ones.
  [[nodiscard]] int64_t most_split_parts() const {
    return std::max<int64_t>((width_ * element_bytes_ / 101 + (4 << 20) / rows_) / state_bytes_ - 1, 1);
  }

  void choose_parts() {
    int64_t parts = wanted_parts();
    const auto fewest_parts = [&] {
      const int64_t most_places = is_direct() ? int64_t{kMostHeld} * kMaxThreads / power_above(least_rows_)
                                              : std::max<int64_t>(most_bytes_ / (least_rows_ * place_bytes_), 1);
      return ceil_div(width_, most_places);
    };
    const bool is_forced = hints_.strategy != Strategy::automatic;
    Strategy strategy = problem_[kStatesIn] ? Strategy::split : is_forced ? hints_.strategy : preferred_strategy(parts);
    if (strategy == Strategy::block && fewest_parts() > 1) strategy = Strategy::cluster;
    if (strategy == Strategy::cluster && std::max<int64_t>(fewest_parts(), 2) > largest_cluster_)
      strategy = Strategy::split;

    if (is_forced) parts = std::max<int64_t>(parts, 2);
    if (hints_.parts > 0) {
      parts = hints_.parts;
    } else if (strategy == Strategy::cluster) {
      parts = std::max<int64_t>(power_above(parts * 3 / 4), 2);  // other sizes leave more multiprocessors unused
    } else if (strategy == Strategy::split) {
      while (fewest_parts() > most_split_parts() && least_rows_ > 1) least_rows_ = power_above(least_rows_) / 2;
      parts = std::min(wanted_parts() > 1 ? wanted_parts() : parts, most_split_parts());
    }
    if (strategy == Strategy::cluster) parts = std::min<int64_t>(parts, largest_cluster_);
    parts = strategy == Strategy::block ? 1 : std::max(parts, fewest_parts());

    // Parts start on a cache line if their rows do.
    const int64_t alignment = geometry_.columns || width_ / parts < 256 ? 8 : 64;
    const int64_t places = std::min(round_up(ceil_div(width_, parts), alignment), width_);
    geometry_.extents[kAxis] = static_cast<int>(std::min(places, problem_.width));
    geometry_.parts = ceil_div(width_, places);
    geometry_.strategy = geometry_.parts == 1 ? Strategy::block : strategy;
  }

  [[nodiscard]] int64_t choose_lanes(int64_t places) const {
    if (is_narrow()) return 1;
    // Threads without a row of their own leave room for the others to take more.
    const int64_t share = is_direct() ? share_ : share_ * power_above(least_rows_) / least_rows_ * 5 / 4;
    const int64_t wanted = hints_.lanes > 0 ? hints_.lanes : ceil_div(places, share);
    const int64_t fewest = ceil_div(places, is_direct() ? kMostHeld : kMostShare);
    return std::min(power_above(std::max(wanted, fewest)), kMaxThreads / power_above(least_rows_));
  }

  void choose_threads() {
    const int64_t places = std::max(geometry_.extents[kAxis], 1);
    const int64_t lanes = choose_lanes(places);
    const int64_t most_slots =
        places >= kLongRow && hints_.threads == 0 ? 1 : extent_of(problem_, kInner) * extent_of(problem_, kOuter);
    const int64_t wanted =
        std::min(power_above(hints_.threads > 0 ? hints_.threads : kUsualThreads), lanes * power_above(most_slots));
    const int64_t threads = std::clamp<int64_t>(std::max(wanted, lanes * power_above(least_rows_)), kWarp,
                                                is_narrow() ? kMaxNarrowThreads : kMaxThreads);

    const int64_t slots = threads / lanes;
    const int64_t turns =
        std::max<int64_t>(share_ * lanes * place_bytes_ / (places * place_bytes_ + row_bytes(problem_)), 1);
    const int64_t most_rows = is_direct() ? slots : std::max(most_bytes_ / (places * place_bytes_), least_rows_);
    geometry_.arrange(problem_, threads, lanes, std::min(hints_.rows > 0 ? hints_.rows : slots * turns, most_rows));
  }

  const RowProblem& problem_;
  const DeviceLimits& limits_;
  const PlanHints& hints_;
  int64_t largest_cluster_;
  KernelForm form_;
  int64_t width_;
  int64_t rows_;
  int element_bytes_;
  int state_bytes_;
  int64_t most_bytes_;  // a tile, so that two blocks fit a multiprocessor
  int place_bytes_ = 0;
  int64_t share_ = 0;  // places a thread
  int64_t least_rows_ = 1;
  Geometry geometry_;
};

}  // namespace

Geometry choose_geometry(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints, int shrink) {
  return Chooser(problem, limits, hints, shrink).geometry();
}

}  // namespace sumexp::plan
