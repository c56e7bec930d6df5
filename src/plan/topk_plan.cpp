#include "plan/topk_plan.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <optional>
#include <ostream>

namespace sumexp::plan {
namespace {

using std::int64_t;

constexpr int kWarpBits = 5;
constexpr int kPackBits = 3;
constexpr int kVectorBytes = 16;
constexpr int kSectorBytes = 32;
constexpr int kReservedBytes = 1024;  // of shared memory, with each block

int bits_to_cover(int64_t size) { return std::bit_width(static_cast<std::uint64_t>(std::max<int64_t>(size, 1) - 1)); }
int hinted_bits(int hint, int otherwise) { return hint > 0 ? bits_to_cover(hint) : otherwise; }

class Planner {
 public:
  Planner(const RowProblem& problem, const Selection& selection, const DeviceLimits& limits, const PlanHints& hints)
      : limits_(limits),
        hints_(hints),
        x_(problem[kScores]),
        result_(problem[kResult]),
        shape_(problem.rows),
        width_(problem.width),
        rows_(problem.rows.product()),
        k_(selection.k),
        neighbours_(!problem.rows.empty() && std::abs(x_.strides[0]) < std::abs(x_.axis_stride) ? problem.rows[0] : 1) {
    // Only the keys of doubles have room for an index past 32 bits.
    const DType accumulator = width_ < (int64_t{1} << 32) - (1 << 16) ? problem.accumulator : DType::float64;
    const bool is_scored = problem[kBias] || problem[kMask] || problem.settings.softcap != 0 || k_ > kMostSelected ||
                           result_.dtype != x_.dtype || stride_bits() > 31 ||
                           (accumulator == DType::float64) != (x_.dtype == DType::float64);
    held_ = {is_scored ? accumulator : x_.dtype, is_scored};
    accumulator_bytes_ = size_of(accumulator);
  }

  [[nodiscard]] TopkPlan plan() const {
    using enum PlanHints::Strategy;
    if (hints_.strategy == block || (hints_.strategy == automatic && has_short_rows())) {
      if (const std::optional<ShortRows> plan = short_rows()) return *plan;
    }
    return long_rows();
  }

 private:
  // Unscored places are read at steps of less than 2^31 bytes.
  [[nodiscard]] int stride_bits() const { return bits_to_cover(std::abs(x_.axis_stride) * size_of(x_.dtype) + 1); }

  // How many threads, as a power of two, each of `tasks` needs to keep the GPU busy.
  [[nodiscard]] int bits_to_fill(int64_t tasks) const {
    return hints_.as_large ? 0 : bits_to_cover(int64_t{limits_.multiprocessors} * 256 / tasks);
  }

  [[nodiscard]] bool has_short_rows() const {
    return neighbours_ == 1 ? width_ * size_of(held_.dtype) <= 7 << 10 || width_ < 128 * k_
                            : width_ < 1400 || width_ < 64 * k_;
  }

  // For blocks that take x in the order of its addresses, `resident` to a multiprocessor. None if x has wide gaps.
  [[nodiscard]] Prefetch plan_prefetch(int blocks, int resident) const {
    constexpr int64_t kMostEarlyBytes = 24 << 20;
    const int bytes = size_of(x_.dtype);
    int64_t span = 1 + (width_ - 1) * x_.axis_stride;
    for (int d = 0; d < shape_.size(); ++d) span += (shape_[d] - 1) * x_.strides[d];
    const bool goes_forward =
        x_.axis_stride >= 0 && std::ranges::all_of(x_.strides, [](int64_t stride) { return stride >= 0; });
    if (!limits_.has_sm90_features || !goes_forward || span > 2 * width_ * rows_) return {};
    const int64_t share = round_up<int64_t>(ceil_div<int64_t>(span * bytes, blocks), kVectorBytes);
    const auto begin = reinterpret_cast<int64_t>(x_.data);
    return {static_cast<int>(std::min<int64_t>(limits_.multiprocessors * resident, kMostEarlyBytes / share)),
            static_cast<int>(share), begin, begin + span * bytes};
  }

  [[nodiscard]] std::optional<ShortRows> short_rows() const {
    if (k_ > kMostSelected || width_ > 1 << kShortIndexBits) return {};
    constexpr int kLeastTileBytes = 4 << 10;
    const int bytes = size_of(held_.dtype);
    ShortRows plan{};
    plan.held = held_;
    plan.packs = static_cast<int>(ceil_div<int64_t>(width_, kTopkPack));
    plan.k = FastDivisor(k_);
    plan.team_bits = std::max(bits_to_cover(k_) - kPackBits, 0);
    const int pack_bytes = kTopkPack * bytes;
    const int row_bytes = plan.packs * pack_bytes;
    const int lane_bytes = bytes == 8 ? 448 : bytes == 4 ? 320 : 256;  // fewer lanes merge less, but hide less latency
    const int usual_lane_bits = std::max(bits_to_cover(ceil_div(row_bytes, lane_bytes)),
                                         std::min(bits_to_fill(rows_), bits_to_cover(plan.packs)));
    plan.lane_bits = std::clamp(hinted_bits(hints_.lanes, usual_lane_bits), plan.team_bits, kWarpBits);
    const auto rounds = [&](int64_t packs) { return ceil_div(packs, int64_t{1} << plan.lane_bits); };
    const int merges = plan.lane_bits - plan.team_bits;
    plan.picks_packs = 2 * (rounds(ceil_div(plan.packs, kTopkPack)) + rounds(k_)) + merges < 2 * rounds(plan.packs);
    plan.pieces = FastDivisor(
        held_.is_scored ? plan.packs : ceil_div(width_ <= kTopkPack / 2 ? row_bytes / 2 : row_bytes, kVectorBytes));
    plan.has_flat_results = shape_.size() <= 1 && result_.strides[0] == k_ && (k_ == 1 || result_.axis_stride == 1);

    plan.is_aligned =
        !held_.is_scored && x_.axis_stride == 1 && reinterpret_cast<std::uintptr_t>(x_.data) % kVectorBytes == 0 &&
        std::ranges::all_of(x_.strides, [&](int64_t stride) { return stride * bytes % kVectorBytes == 0; });

    // Odd pitches spread the rows over the banks.
    const int header_bytes = short_row_header_bytes(accumulator_bytes_, held_.is_scored);
    plan.places_pitch = row_bytes | kVectorBytes;
    plan.lists_pitch = static_cast<int>(k_ | 1) * std::min(2 * bytes, 12);
    const int bytes_a_row = header_bytes + plan.places_pitch + plan.lists_pitch;

    const int sector_bits = bits_to_cover(std::min<int64_t>(neighbours_, kSectorBytes / size_of(x_.dtype)));
    const int usual_thread_bits = thread_bits(std::max(7, sector_bits + plan.lane_bits), 0);
    const int usual_row_bits = bits_to_fill(rows_) > 0 ? 0
                                                       : std::min(bits_to_cover(kLeastTileBytes / (width_ * bytes)),
                                                                  usual_thread_bits - plan.lane_bits + 1);
    int row_bits = std::max(usual_thread_bits - plan.lane_bits, hinted_bits(hints_.rows, usual_row_bits));
    const int least_row_bits = kWarpBits - plan.lane_bits;
    const int most_bytes =
        std::min(limits_.shared_bytes_per_block, limits_.shared_bytes_per_multiprocessor / 2 - kReservedBytes);
    for (; int64_t{bytes_a_row} << row_bits > most_bytes; --row_bits) {
      if (row_bits == least_row_bits) return {};
    }
    plan.rows = 1 << row_bits;
    plan.threads = 1 << std::min(usual_thread_bits, row_bits + plan.lane_bits);
    plan.blocks = static_cast<int>(ceil_div<int64_t>(rows_, plan.rows));
    plan.neighbour_bits = std::min({bits_to_cover(neighbours_), row_bits, kWarpBits});
    plan.places_offset = plan.rows * header_bytes;
    plan.lists_offset = plan.places_offset + plan.rows * plan.places_pitch;
    plan.shared_bytes = plan.lists_offset + plan.rows * plan.lists_pitch;
    plan_overlap(plan);
    return plan;
  }

  void plan_overlap(ShortRows& plan) const {
    constexpr int64_t kWidestSweep = 1 << 20;  // bytes of neighbouring rows, which blocks take at about the same time
    const int multiprocessors = limits_.multiprocessors;
    const int resident = std::min(limits_.shared_bytes_per_multiprocessor / (plan.shared_bytes + kReservedBytes),
                                  (accumulator_bytes_ == 8 ? 1 : 2) * kMostTopkThreads / plan.threads);
    const int bytes = size_of(x_.dtype);
    plan.prefetches_each_place = neighbours_ * width_ * bytes > kWidestSweep;
    if (!plan.prefetches_each_place || (x_.strides[0] == 1 && width_ <= plan.threads))
      plan.prefetch = plan_prefetch(plan.blocks, resident);
    if (plan.prefetches_each_place) plan.prefetch.bytes = round_up(plan.rows * bytes, kVectorBytes);

    // A kernel that starts early goes where there is room first. So that a single wave still spreads evenly, its blocks
    // take so much shared memory that no more fit.
    const int even_share = ceil_div(plan.blocks, multiprocessors);
    if (limits_.has_sm90_features && even_share > 1 && even_share < resident) {
      plan.shared_bytes = limits_.shared_bytes_per_multiprocessor / (even_share + 1);
    }
  }

  [[nodiscard]] LongRows long_rows() const {
    constexpr int kMostRoundBits = 4;  // which keeps a lane's running sum short
    LongRows plan{};
    plan.held = held_;
    plan.neighbours = FastDivisor(neighbours_);
    plan.alignment = !held_.is_scored && x_.axis_stride == 1 && neighbours_ == 1 ? kVectorBytes : 1;

    // The second launch reads each record. A sort reads k chunks again, and a selection about k^2 / chunks of them.
    const int place_bits = bits_to_cover(fold_places(size_of(held_.dtype), held_.is_scored));
    const int64_t spacing = width_ / k_;
    // Very long rows take larger chunks, so that a block's threads have few records each.
    const int selecting_bits =
        std::min({(bits_to_cover(30 * spacing) - 1) / 2, bits_to_cover(spacing / 6), neighbours_ > 16 ? 8 : 9});
    const int balanced_bits = k_ > kMostSelected ? bits_to_cover(spacing) / 2
                                                 : std::max(selecting_bits, std::min(bits_to_cover(width_) - 11, 11));
    const int wanted_bits = hints_.parts > 0 ? bits_to_cover(ceil_div<int64_t>(width_, hints_.parts)) : balanced_bits;
    // Wider places leave more time to join lanes. Across many rows, lanes would only split the runs that a warp reads.
    const int usual_lane_bits =
        bits_to_cover(size_of(held_.dtype)) + (neighbours_ > 16 ? 0 : 2) + (wanted_bits > 9 ? 1 : 0);
    plan.lane_bits = std::clamp(hinted_bits(hints_.lanes, usual_lane_bits), 0,
                                std::clamp(std::min(wanted_bits - place_bits, 31 - stride_bits()), 0, kWarpBits));
    plan.chunk_bits =
        place_bits + plan.lane_bits + std::clamp(wanted_bits - place_bits - plan.lane_bits, 0, kMostRoundBits);
    const int64_t early_places = (plan.alignment - 1) / size_of(x_.dtype);
    const int64_t chunks = ceil_div(width_ + early_places, int64_t{1} << plan.chunk_bits);
    plan.chunks = FastDivisor(chunks);
    plan.fold_blocks = static_cast<int>(ceil_div<int64_t>(rows_ * chunks << plan.lane_bits, kFoldThreads));
    plan.prefetch = plan_prefetch(plan.fold_blocks, 8);

    plan.lists_offset = plan.scratch_bytes = rows_ * chunks * 2 * key_bytes();
    k_ > kMostSelected ? plan_sort(plan) : plan_selection(plan);
    return plan;
  }

  [[nodiscard]] int key_bytes() const { return 2 * accumulator_bytes_; }

  [[nodiscard]] int thread_bits(int usual, int least) const {
    return std::clamp(hinted_bits(hints_.threads, usual), std::max(kWarpBits, least), bits_to_cover(kMostTopkThreads));
  }

  void plan_selection(LongRows& plan) const {
    const int chunks = plan.chunks.divisor();
    const int k = static_cast<int>(k_);
    const int offer_bits = bits_to_cover(2 * k);
    const int bits = thread_bits(
        std::min(bits_to_cover(chunks / 2), std::max(bits_to_fill(rows_) + 1, bits_to_cover(chunks / 3))), offer_bits);
    plan.threads = 1 << bits;
    plan.group_bits = std::max(std::min(bits, bits_to_cover(chunks + 1) - 1) - std::max(offer_bits, 4), 0);
    plan.capacity = std::max(plan.threads, 4 * k);
    plan.shared_bytes = (k + plan.capacity) * key_bytes() + plan.capacity * 4;
  }

  void plan_sort(LongRows& plan) const {
    const int64_t chunks = plan.chunks.divisor();
    plan.threads = 1 << thread_bits(bits_to_cover(k_ / 4), 0);
    plan.sorted_chunks = 2 * k_ < chunks ? k_ : chunks;
    for (const int64_t keys : {chunks, plan.sorted_chunks << plan.chunk_bits}) {
      for (SortedRuns runs = SortedRuns::of(keys);; runs = runs.merged(k_)) {
        plan.list_keys = std::max(plan.list_keys, runs.count * runs.keys);
        if (runs.count == 1) break;
      }
    }
    plan.scratch_bytes += 3 * rows_ * plan.list_keys * key_bytes();
  }

  const DeviceLimits& limits_;
  const PlanHints& hints_;
  const RowOperand& x_;
  const RowOperand& result_;
  const Dims& shape_;
  int64_t width_;
  int64_t rows_;
  int64_t k_;
  int64_t neighbours_;
  HeldType held_{};
  int accumulator_bytes_ = 0;
};

}  // namespace

TopkPlan plan_topk(const RowProblem& problem, const Selection& selection, const DeviceLimits& limits,
                   const PlanHints& hints) {
  return Planner(problem, selection, limits, hints).plan();
}

bool fits_one_topk_plan(const RowProblem& problem, const Selection& selection, const DeviceLimits& limits,
                        const PlanHints& hints) {
  constexpr int64_t kMostScratchBytes = 256 << 20;
  if (problem.rows.product() > 1 << 30) return false;
  const TopkPlan plan = plan_topk(problem, selection, limits, hints);
  return !std::holds_alternative<LongRows>(plan) || std::get<LongRows>(plan).scratch_bytes <= kMostScratchBytes;
}

std::ostream& operator<<(std::ostream& stream, const TopkPlan& plan) {
  if (const auto* rows = std::get_if<ShortRows>(&plan)) {
    return stream << "top-k of staged rows, " << rows->blocks << " blocks of " << rows->threads << " threads and "
                  << rows->rows << " rows, " << (1 << rows->lane_bits) << " lanes a row"
                  << (rows->picks_packs ? ", packs first" : "");
  }
  const auto& rows = std::get<LongRows>(plan);
  return stream << "top-k of " << rows.chunks.divisor() << " chunks of " << (1 << rows.chunk_bits) << " a row, "
                << (1 << rows.lane_bits) << " lanes a chunk, then " << (rows.list_keys > 0 ? "a merge sort and " : "")
                << rows.threads << " threads a row";
}

}  // namespace sumexp::plan
