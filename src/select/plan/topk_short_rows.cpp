#include <cmath>

#include "select/plan/topk_planner.hpp"

namespace sumexp::plan {

std::optional<ShortRows> TopkPlanner::short_rows() const {
  if (k_ > kMostSelected || width_ > 1 << kShortIndexBits) return {};
  const int bytes = size_of(held_.dtype);
  ShortRows plan{};
  plan.held = held_;
  plan.packs = static_cast<int>(ceil_div<int64_t>(width_, kTopkPack));
  plan.k = FastDivisor(k_);
  plan.list_bits = std::max(bits_to_cover(k_) - bits_to_cover(kTopkPack), 0);
  const int row_bytes = plan.packs * kTopkPack * bytes;
  const int lane_bytes = bytes == 8 ? 448 : bytes == 4 ? 320 : 256;  // fewer lanes merge less, but hide less latency
  const int usual_lane_bits = std::max(bits_to_cover(ceil_div(row_bytes, lane_bytes)),
                                       std::min(bits_to_fill(rows_), bits_to_cover(plan.packs)));
  plan.lane_bits = std::clamp(hinted_bits(hints_.lanes, usual_lane_bits), plan.list_bits, kWarpBits);
  plan_networks(plan);
  plan.pieces = FastDivisor(
      held_.is_scored ? plan.packs : ceil_div(width_ <= kTopkPack / 2 ? row_bytes / 2 : row_bytes, kPacketBytes));
  plan.has_flat_results = shape_.size() <= 1 && result_.strides[0] == k_ && (k_ == 1 || result_.axis_stride == 1);

  plan.is_aligned = !held_.is_scored && !rotates_ && x_.axis_stride == 1 &&
                    reinterpret_cast<std::uintptr_t>(x_.data) % kPacketBytes == 0 &&
                    std::ranges::all_of(x_.strides, [&](int64_t stride) { return stride * bytes % kPacketBytes == 0; });

  if (!plan_blocks(plan)) return {};
  plan_overlap(plan);
  return plan;
}

// Counts rounds, in which each lane sorts a pack of keys, and halves of one for joining two lists.
void TopkPlanner::plan_networks(ShortRows& plan) const {
  const auto rounds = [&](int64_t packs) { return static_cast<double>(ceil_div(packs, int64_t{1} << plan.lane_bits)); };
  if (k_ >= plan.packs) return;
  const double for_packs = rounds(ceil_div(plan.packs, kTopkPack)) + 0.5 * (plan.lane_bits - plan.list_bits);
  const double for_places = rounds(k_);
  // For places in random order, with room for their spread.
  const double expected = -plan.packs * std::log1p(-static_cast<double>(k_) / plan.packs);
  const int candidates = round_up(static_cast<int>(1.5 * expected) + kTopkPack, kTopkPack);
  const double for_candidates = rounds(candidates / kTopkPack - 1) + for_places / (2 + plan.list_bits);
  const bool collects = hints_.parts == 0 ? for_candidates < for_places : hints_.parts % 2 == 0;
  plan.picks_packs = for_packs + (collects ? for_candidates : for_places) < rounds(plan.packs);
  if (plan.picks_packs && collects) plan.most_candidates = candidates;
}

// Returns false if a warp's rows do not fit in shared memory.
bool TopkPlanner::plan_blocks(ShortRows& plan) const {
  constexpr int kLeastTileBytes = 4 << 10;
  const int bytes = size_of(held_.dtype);
  // Odd pitches spread the rows over the banks.
  const int header_bytes = short_row_header_bytes(accumulator_bytes_, held_.is_scored);
  plan.places_pitch = plan.packs * kTopkPack * bytes | kPacketBytes;
  const int key_bytes = std::min(2 * bytes, 12);
  const int candidate_keys = plan.most_candidates > 0 ? ceil_div(4 + 2 * plan.most_candidates, key_bytes) : 0;
  plan.lists_pitch = static_cast<int>((k_ + candidate_keys) | 1) * key_bytes;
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
    if (row_bits == least_row_bits) return false;
  }
  plan.rows = 1 << row_bits;
  plan.threads = 1 << std::min(usual_thread_bits, row_bits + plan.lane_bits);
  plan.blocks = static_cast<int>(ceil_div<int64_t>(rows_, plan.rows));
  plan.neighbour_bits = std::min({bits_to_cover(neighbours_), row_bits, kWarpBits});
  plan.places_offset = plan.rows * header_bytes;
  plan.lists_offset = plan.places_offset + plan.rows * plan.places_pitch;
  plan.shared_bytes = plan.lists_offset + plan.rows * plan.lists_pitch;
  return true;
}

void TopkPlanner::plan_overlap(ShortRows& plan) const {
  constexpr int64_t kWidestSweep = 1 << 20;  // bytes of neighbouring rows, which blocks take at about the same time
  const int multiprocessors = limits_.multiprocessors;
  const int resident = std::min(limits_.shared_bytes_per_multiprocessor / (plan.shared_bytes + kReservedBytes),
                                (accumulator_bytes_ == 8 ? 1 : 2) * kMostTopkThreads / plan.threads);
  const int bytes = size_of(x_.dtype);
  plan.prefetches_each_place = neighbours_ * width_ * bytes > kWidestSweep;
  if (!plan.prefetches_each_place || (x_.strides[0] == 1 && width_ <= plan.threads))
    plan.prefetch = plan_prefetch(plan.blocks, resident);
  if (plan.prefetches_each_place) plan.prefetch.bytes = round_up(plan.rows * bytes, kPacketBytes);

  // A kernel that starts early goes where there is room first. So that a single wave still spreads evenly, its blocks
  // take so much shared memory that no more fit.
  const int even_share = ceil_div(plan.blocks, multiprocessors);
  if (limits_.has_sm90_features && even_share > 1 && even_share < resident) {
    plan.shared_bytes = limits_.shared_bytes_per_multiprocessor / (even_share + 1);
  }
}

}  // namespace sumexp::plan
