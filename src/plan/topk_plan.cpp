#include "plan/topk_plan.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>
#include <optional>
#include <ostream>

#include "core/layout.hpp"

namespace sumexp::plan {
namespace {

using std::int64_t;

constexpr int kWarpBits = 5;
constexpr int kPackBits = 3;
constexpr int kVectorBytes = 16;
constexpr int kSectorBytes = 32;

int bits_to_cover(int64_t size) { return std::bit_width(static_cast<std::uint64_t>(std::max<int64_t>(size, 1) - 1)); }
int hinted_bits(int hint, int otherwise) { return hint > 0 ? bits_to_cover(hint) : otherwise; }

class Planner {
 public:
  Planner(const RowProblem& problem, const Selection& selection, const DeviceLimits& limits, const PlanHints& hints)
      : limits_(limits),
        hints_(hints),
        x_(problem[kScores]),
        width_(problem.width),
        rows_(problem.rows.product()),
        k_(selection.k),
        neighbours_(!problem.rows.empty() && std::abs(x_.strides[0]) < std::abs(x_.axis_stride) ? problem.rows[0] : 1) {
    // Only the keys of doubles have room for an index past 32 bits.
    const DType accumulator = width_ < std::numeric_limits<std::uint32_t>::max() ? problem.accumulator : DType::float64;
    const bool is_scored = problem[kBias] || problem[kMask] || problem.settings.softcap != 0 || k_ > kMostSelected ||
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
  // How many threads, as a power of two, each of `tasks` needs to keep the GPU busy.
  [[nodiscard]] int bits_to_fill(int64_t tasks) const {
    return hints_.as_large ? 0 : bits_to_cover(int64_t{limits_.multiprocessors} * 256 / tasks);
  }

  [[nodiscard]] bool has_short_rows() const { return width_ <= 2048 + 32 * k_; }

  [[nodiscard]] std::optional<ShortRows> short_rows() const {
    if (k_ > kMostSelected || width_ > 1 << kShortIndexBits) return {};
    constexpr int kLaneBytes = 256;
    constexpr int kLeastTileBytes = 8 << 10;
    const int bytes = size_of(held_.dtype);
    ShortRows plan{};
    plan.held = held_;
    plan.packs = static_cast<int>(ceil_div<int64_t>(width_, kTopkPack));
    plan.k = FastDivisor(k_);
    plan.team_bits = std::max(bits_to_cover(k_) - kPackBits, 0);
    const int pack_bytes = kTopkPack * bytes;
    const int row_bytes = plan.packs * pack_bytes;
    const int usual_lane_bits = std::max(bits_to_cover(ceil_div(row_bytes, kLaneBytes)),
                                         std::min(bits_to_fill(rows_), bits_to_cover(plan.packs)));
    plan.lane_bits = std::clamp(hinted_bits(hints_.lanes, usual_lane_bits), plan.team_bits, kWarpBits);
    const auto rounds = [&](int64_t packs) { return ceil_div(packs, int64_t{1} << plan.lane_bits); };
    const int merges = plan.lane_bits - plan.team_bits;
    plan.picks_packs = 2 * (rounds(ceil_div(plan.packs, kTopkPack)) + rounds(k_)) + merges < 2 * rounds(plan.packs);
    plan.pieces = FastDivisor(held_.is_scored ? plan.packs : row_bytes / kVectorBytes);

    plan.is_aligned =
        !held_.is_scored && x_.axis_stride == 1 && reinterpret_cast<std::uintptr_t>(x_.data) % kVectorBytes == 0 &&
        std::ranges::all_of(x_.strides, [&](int64_t stride) { return stride * bytes % kVectorBytes == 0; });

    // Odd pitches spread the rows over the banks.
    const int header_bytes = short_row_header_bytes(accumulator_bytes_, held_.is_scored);
    plan.places_pitch = row_bytes | kVectorBytes;
    plan.lists_pitch = static_cast<int>(k_ | 1) * std::min(2 * bytes, 12);
    const int bytes_a_row = header_bytes + plan.places_pitch + plan.lists_pitch;

    const int sector_bits = bits_to_cover(std::min<int64_t>(neighbours_, kSectorBytes / size_of(x_.dtype)));
    const int usual_thread_bits = std::max(7, sector_bits + plan.lane_bits);
    const int thread_bits =
        std::clamp(hinted_bits(hints_.threads, usual_thread_bits), kWarpBits, bits_to_cover(kMostTopkThreads));
    const int usual_row_bits = bits_to_fill(rows_) > 0 ? 0 : bits_to_cover(kLeastTileBytes / (2 * width_ * bytes));
    int row_bits = std::max(thread_bits - plan.lane_bits, hinted_bits(hints_.rows, usual_row_bits));
    const int least_row_bits = kWarpBits - plan.lane_bits;
    const int most_bytes = std::min(limits_.shared_bytes_per_block, limits_.shared_bytes_per_multiprocessor / 2 - 1024);
    for (; int64_t{bytes_a_row} << row_bits > most_bytes; --row_bits) {
      if (row_bits == least_row_bits) return {};
    }
    plan.rows = 1 << row_bits;
    plan.threads = 1 << std::min(thread_bits, row_bits + plan.lane_bits);
    plan.blocks = static_cast<int>(ceil_div<int64_t>(rows_, plan.rows));
    plan.neighbour_bits = std::min({bits_to_cover(neighbours_), row_bits, kWarpBits});
    plan.places_offset = plan.rows * header_bytes;
    plan.lists_offset = plan.places_offset + plan.rows * plan.places_pitch;
    plan.shared_bytes = plan.rows * bytes_a_row;
    return plan;
  }

  [[nodiscard]] LongRows long_rows() const {
    constexpr int kMostRoundBits = 4;  // which keeps a lane's running sum short
    LongRows plan{};
    plan.held = held_;
    plan.neighbours = FastDivisor(neighbours_);
    plan.alignment = !held_.is_scored && x_.axis_stride == 1 && neighbours_ == 1 ? kVectorBytes : 1;

    plan.element_bits = bits_to_cover(size_of(x_.dtype));

    // The second launch reads width / size records and k * size places. Across a stride, each costs it a sector.
    const int place_bits = bits_to_cover(fold_places(size_of(held_.dtype), held_.is_scored));
    const int balanced_bits = bits_to_cover(width_ / k_ / (neighbours_ > 1 ? 4 : 1)) / 2 + 1;
    const int wanted_bits = hints_.parts > 0 ? bits_to_cover(ceil_div<int64_t>(width_, hints_.parts)) : balanced_bits;
    const int usual_lane_bits = std::max(kWarpBits - bits_to_cover(neighbours_), 0);
    plan.lane_bits =
        std::clamp(hinted_bits(hints_.lanes, usual_lane_bits), 0, std::clamp(wanted_bits - place_bits, 0, kWarpBits));
    plan.chunk_bits =
        place_bits + plan.lane_bits + std::clamp(wanted_bits - place_bits - plan.lane_bits, 0, kMostRoundBits);
    const int64_t early_places = (plan.alignment - 1) / size_of(x_.dtype);
    const int64_t chunks = ceil_div(width_ + early_places, int64_t{1} << plan.chunk_bits);
    plan.chunks = FastDivisor(chunks);
    plan.fold_blocks = static_cast<int>(ceil_div<int64_t>(rows_ * chunks << plan.lane_bits, kFoldThreads));
    if (limits_.has_sm90_features && plan.alignment > 1) plan.early_blocks = limits_.multiprocessors * 8;

    const int key_bytes = 2 * accumulator_bytes_;
    const int64_t listed_places = std::min(k_, chunks) << plan.chunk_bits;
    const int64_t k = std::min<int64_t>(k_, kMostSelected);
    const int usual_thread_bits =
        std::min(bits_to_cover(std::max(chunks / 2, listed_places / kTopkPack)), std::max(bits_to_fill(rows_) + 2, 6));
    plan.threads = 1 << std::clamp(hinted_bits(hints_.threads, usual_thread_bits),
                                   std::max(kWarpBits, bits_to_cover(2 * k)), bits_to_cover(kMostTopkThreads));
    plan.capacity = std::max(plan.threads / 2, static_cast<int>(4 * k));
    plan.shared_bytes = static_cast<int>(plan.threads + plan.capacity + 2 * k) * key_bytes;

    if (k_ > kMostSelected) {
      for (const int64_t keys : {chunks, listed_places}) {
        for (SortedRuns runs = SortedRuns::of(keys);; runs = runs.merged(k_)) {
          plan.list_keys = std::max(plan.list_keys, runs.count * runs.keys);
          if (runs.count == 1) break;
        }
      }
    }
    plan.lists_offset = rows_ * chunks * key_bytes;
    plan.scratch_bytes = plan.lists_offset + 3 * rows_ * plan.list_keys * key_bytes;
    return plan;
  }

  const DeviceLimits& limits_;
  const PlanHints& hints_;
  const RowOperand& x_;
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
