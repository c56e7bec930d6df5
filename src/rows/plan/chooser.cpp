#include "rows/plan/chooser.hpp"

#include <algorithm>

#include "core/layout.hpp"
#include "rows/plan/tile_shape.hpp"
#include "rows/row_ops.hpp"

namespace sumexp::plan {
namespace {

using std::int64_t;

// Given the kernel and a thread's share, chooses in turn the fewest rows a tile, the strategy and its parts, and the
// threads.
class Chooser {
 public:
  Chooser(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints, int shrink)
      : problem_(problem),
        limits_(limits),
        hints_(hints),
        largest_cluster_(limits.has_sm90_features ? limits.largest_cluster : 1),
        width_(std::max<int64_t>(problem.width, 1)),
        rows_(problem.rows.product()),
        element_bytes_(size_of(problem.lead().dtype)),
        place_bytes_(place_bytes(problem)),
        state_bytes_(ops::state_fields(problem.op) * size_of(problem.accumulator)),
        most_bytes_(std::max((limits.shared_bytes_per_block / 2 - (4 << 10)) >> shrink, 64)) {
    geometry_.columns = takes_columns(problem);
    geometry_.kernel = choose_kernel(problem, limits, hints);
    share_ = choose_share(problem, geometry_.kernel, limits, hints);
    least_rows_ =
        std::clamp<int64_t>(geometry_.columns ? least_columns() : least_rows(problem), 1,
                            std::clamp<int64_t>(most_bytes_ / 16 / place_bytes_, 1, is_direct() ? kUsualThreads : 256));
    choose_parts();
    if (loops_over_tiles() && geometry_.strategy != Strategy::split) geometry_.kernel = KernelKind::looping;
    choose_threads();
  }

  [[nodiscard]] const Geometry& geometry() const { return geometry_; }

 private:
  [[nodiscard]] bool is_direct() const { return geometry_.kernel == KernelKind::direct; }
  [[nodiscard]] bool is_narrow() const { return geometry_.kernel == KernelKind::narrow; }
  [[nodiscard]] bool is_stream() const { return geometry_.kernel == KernelKind::stream; }
  [[nodiscard]] bool has_clusters() const { return largest_cluster_ > 1; }
  [[nodiscard]] bool emits() const { return static_cast<bool>(problem_[kOut]); }

  [[nodiscard]] int64_t inner() const { return extent_of(problem_, kInner); }

  [[nodiscard]] bool loops_over_tiles() const { return !is_direct() && plan::loops_over_tiles(problem_, hints_); }

  // Column tiles also hold each other's states, and need a third block a multiprocessor to hide the wait for them.
  [[nodiscard]] bool fits_a_cluster(int64_t rows) const {
    const int64_t bytes = width_ * rows * place_bytes_ / largest_cluster_ + largest_cluster_ * rows * state_bytes_;
    return has_clusters() && bytes <= (rows == 1 ? most_bytes_ : most_bytes_ * 3 / 4);
  }

  // Runs of 128 bytes suit memory best. Half as much keeps a tall tile on chip. But where runs share their first and
  // last sectors with other tiles, they must be long, and best are whole rows of memory.
  [[nodiscard]] int64_t least_columns() const {
    if (hints_.rows > 0) return std::min<int64_t>(hints_.rows, inner());
    constexpr int64_t kRoomyBytes = 256 << 10;
    const bool is_odd = problem_.lead().axis_stride * element_bytes_ % kSectorBytes != 0;
    const int64_t columns = (is_odd || (!emits() && !is_direct()) ? 256 : 128) / element_bytes_;
    const int64_t bytes = columns * width_ * place_bytes_;
    const auto halved_if = [&](bool halves) { return even_rows(problem_, halves ? columns / 2 : columns); };
    if (is_direct()) return halved_if(width_ * columns > int64_t{kMostHeld} * kMaxThreads);
    if (is_stream() || is_narrow()) return halved_if(false);
    if (!has_clusters()) return halved_if(bytes > most_bytes_ && bytes / 2 <= most_bytes_);
    if (is_odd && emits() && bytes <= kRoomyBytes / (element_bytes_ == 4 ? 2 : 8))
      return even_rows(problem_, 2 * columns);
    return halved_if(!is_odd && emits() && bytes > kRoomyBytes && fits_a_cluster(halved_if(true)));
  }

  // How many blocks would share a row if nothing limited them.
  [[nodiscard]] int64_t wanted_parts() const {
    const int64_t longest_heavy = problem_.op == RowOp::kl_divergence ? 64 << 10 : 128 << 10;
    const bool reads_lightly = !emits() && ((!problem_[kTarget] && !problem_[kFirst]) || element_bytes_ == 8 ||
                                            width_ * element_bytes_ > longest_heavy);
    const int64_t usual = is_direct() || least_rows_ > 1                                    ? kUsualThreads
                          : reads_lightly                                                   ? kUsualThreads / 2
                          : (emits() && problem_[kTarget]) || is_heavy_divergence(problem_) ? 2 * kUsualThreads
                                                                                            : kUsualThreads;
    const int64_t places =
        is_direct() ? std::max<int64_t>(share_ * std::max(usual, 2 * power_above(least_rows_)) / least_rows_, 1)
                    : share_ * std::max<int64_t>(power_above(ceil_div(usual * 7 / 8, least_rows_)), 2);
    // One block takes a somewhat longer row sooner than two do.
    return is_narrow() || width_ <= (is_direct() ? 2 * places : places * 5 / 4) ? 1 : ceil_div(width_, places);
  }

  [[nodiscard]] Strategy preferred_strategy(int64_t parts) const {
    if (parts == 1) return Strategy::block;
    if (!has_clusters()) return emits() ? Strategy::block : Strategy::split;
    // A thread of a column tile merges all of its cluster's states, which costs more than a larger block.
    if (!emits() && geometry_.columns && !is_direct() && parts <= 4) return Strategy::block;
    // A cluster lies within one group of multiprocessors, so a few large ones leave most of the GPU idle.
    const bool is_underused = ceil_div(rows_, least_rows_) * largest_cluster_ < limits_.multiprocessors / 2;
    // With nothing to emit, blocks gain little by waiting for each other.
    const int64_t most_parts = emits()       ? (is_underused ? 2 * largest_cluster_ : parts)
                               : is_direct() ? largest_cluster_
                                             : 4;
    return parts <= most_parts && (!is_staged(geometry_.kernel) || fits_a_cluster(least_rows_)) ? Strategy::cluster
                                                                                                : Strategy::split;
  }

  // Keeps the partial states under 1% of the inputs plus 4 MB, with room for the merged ones.
  [[nodiscard]] int64_t most_split_parts() const {
    return std::max<int64_t>((width_ * input_bytes(problem_) / 101 + (4 << 20) / rows_) / state_bytes_ - 1, 1);
  }

  void choose_parts() {
    int64_t parts = wanted_parts();
    const auto fewest_parts = [&] {
      const int64_t most_places = is_direct()   ? kMostHeld * most_lanes()
                                  : is_stream() ? kMostShare * most_lanes()
                                                : std::max<int64_t>(most_bytes_ / (least_rows_ * place_bytes_), 1);
      return ceil_div(width_, most_places);
    };
    const bool is_forced = hints_.strategy != Strategy::automatic;
    Strategy strategy = problem_[kStatesIn] ? Strategy::split : is_forced ? hints_.strategy : preferred_strategy(parts);
    if (strategy == Strategy::block && fewest_parts() > 1) {
      strategy = Strategy::cluster;
      parts = emits() ? parts : fewest_parts();
    }
    if (strategy == Strategy::cluster && std::max<int64_t>(fewest_parts(), 2) > largest_cluster_)
      strategy = Strategy::split;

    if (is_forced) parts = std::max<int64_t>(parts, 2);
    if (hints_.parts > 0) {
      parts = hints_.parts;
    } else if (strategy == Strategy::cluster) {
      parts = std::max<int64_t>(power_above(parts * 3 / 4), 2);  // other sizes leave more multiprocessors unused
      if (is_heavy_divergence(problem_)) parts = std::max(parts, power_above(fewest_parts()));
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

  [[nodiscard]] int64_t most_lanes() const { return power_below(most_threads(geometry_.kernel) / least_rows_); }

  [[nodiscard]] int64_t choose_lanes(int64_t places) const {
    if (is_narrow()) return 1;
    // Lanes come in powers of two, so a share may be somewhat larger, and more so to keep a part's block small.
    const bool is_large_part = geometry_.parts > 1 && places * least_rows_ > share_ * kUsualThreads;
    const int64_t share = is_direct() ? share_ : share_ * (is_large_part ? 6 : 5) / 4;
    // A block of only two warps would hold a long row's memory too long.
    const bool fills_a_block = emits() && !problem_[kTarget] && !is_direct() && places >= 2 * kLongRow;
    const int64_t wanted =
        hints_.lanes > 0 ? hints_.lanes : std::max<int64_t>(ceil_div(places, share), fills_a_block ? kUsualThreads : 1);
    const int64_t fewest = ceil_div(places, is_direct() ? kMostHeld : kMostShare);
    const int64_t lanes = power_above(std::max(wanted, fewest));
    // Under a narrow window a row is mostly zeros to write, which go faster in whole lines than in half lines.
    const RowSettings& settings = problem_.settings;
    const bool is_mostly_hidden = settings.windowed && settings.window_end - settings.window_begin <= width_ / 2;
    const bool doubles = is_mostly_hidden && emits() && hints_.lanes == 0 && lanes * kGroup * element_bytes_ == 64;
    return std::min(doubles ? 2 * lanes : lanes, most_lanes());
  }

  void choose_threads() {
    const int64_t places = std::max(geometry_.extents[kAxis], 1);
    const int64_t lanes = choose_lanes(places);
    // Long rows go one to a tile, but a few together share the cost of fetching their targets.
    const bool is_long = places >= kLongRow || (geometry_.parts > 1 && !is_direct());
    const bool pairs_up =
        is_long && problem_[kTarget] && geometry_.parts == 1 && lanes == 2 * kWarp && element_bytes_ == 2;
    const int64_t most_teams = is_long && !pairs_up && hints_.threads == 0 ? 1 : inner() * extent_of(problem_, kOuter);
    const int64_t usual = pairs_up ? 2 * kUsualThreads : kUsualThreads;
    const int64_t wanted =
        std::min(power_above(hints_.threads > 0 ? hints_.threads : usual), power_below(most_threads(geometry_.kernel)));
    const int64_t needed = is_direct() || !geometry_.columns ? power_above(least_rows_) : least_rows_;
    const int64_t teams = std::max({std::min(wanted / lanes, power_above(most_teams)), needed, kWarp / lanes});
    const int64_t turns =
        std::max<int64_t>(share_ * lanes * place_bytes_ / (places * place_bytes_ + row_bytes(problem_)), 1);
    const int64_t most_rows =
        !is_staged(geometry_.kernel) ? teams : std::max(most_bytes_ / (places * place_bytes_), least_rows_);
    const int64_t rows = hints_.rows > 0 ? hints_.rows
                         : is_direct()   ? teams * turns
                                         : filling_rows(problem_, teams, teams * turns, places);
    geometry_.arrange(problem_, teams, lanes, std::min(rows, most_rows));
  }

  const RowProblem& problem_;
  const DeviceLimits& limits_;
  const PlanHints& hints_;
  int64_t largest_cluster_;
  int64_t width_;
  int64_t rows_;
  int element_bytes_;
  int place_bytes_;
  int state_bytes_;
  int64_t most_bytes_;  // a tile, so that two blocks fit a multiprocessor
  int64_t share_ = 0;   // places a thread
  int64_t least_rows_ = 1;
  Geometry geometry_;
};

}  // namespace

Geometry choose_geometry(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints, int shrink) {
  return Chooser(problem, limits, hints, shrink).geometry();
}

}  // namespace sumexp::plan
