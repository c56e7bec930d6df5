#include "select/plan/topk_planner.hpp"

namespace sumexp::plan {

// The second launch reads each record. A sort reads k sections again, and a selection about k^2 / (2 * sections).
int TopkPlanner::wanted_section_bits() const {
  if (hints_.parts > 0) return bits_to_cover(ceil_div<int64_t>(width_, hints_.parts));
  const int64_t spacing = width_ / k_;
  if (k_ > kMostSelected) return bits_to_cover(spacing) / 2;
  const int balanced =
      std::min({(bits_to_cover(30 * spacing) - 1) / 2, bits_to_cover(spacing / 6), neighbours_ > 16 ? 8 : 9});
  // Very long rows take larger sections, so that a block's threads have few records each.
  return std::max(balanced, std::min(bits_to_cover(width_) - 11, 11));
}

LongRows TopkPlanner::long_rows() const {
  constexpr int kMostRoundBits = 4;  // which keeps a lane's running sum short
  LongRows plan{};
  plan.held = held_;
  plan.neighbours = FastDivisor(neighbours_);
  plan.alignment = !held_.is_scored && x_.axis_stride == 1 && neighbours_ == 1 ? kPacketBytes : 1;

  const int place_bits = bits_to_cover(fold_places(size_of(held_.dtype), held_.is_scored));
  const int wanted_bits = wanted_section_bits();
  // Wider places leave more time to join lanes. Across many rows, lanes would only split the runs that a warp reads.
  const int usual_lane_bits =
      bits_to_cover(size_of(held_.dtype)) + (neighbours_ > 16 ? 0 : 2) + (wanted_bits > 9 ? 1 : 0);
  plan.lane_bits = std::clamp(hinted_bits(hints_.lanes, usual_lane_bits), 0,
                              std::clamp(std::min(wanted_bits - place_bits, 31 - stride_bits()), 0, kWarpBits));
  plan.section_bits =
      place_bits + plan.lane_bits + std::clamp(wanted_bits - place_bits - plan.lane_bits, 0, kMostRoundBits);
  const int64_t early_places = (plan.alignment - 1) / size_of(x_.dtype);
  const int64_t sections = ceil_div(width_ + early_places, int64_t{1} << plan.section_bits);
  plan.sections = FastDivisor(sections);
  plan.fold_blocks = static_cast<int>(ceil_div<int64_t>(rows_ * sections << plan.lane_bits, kFoldThreads));
  plan.prefetch = plan_prefetch(plan.fold_blocks, 8);

  plan.lists_offset = plan.scratch_bytes = rows_ * sections * 4 * accumulator_bytes_;
  k_ > kMostSelected ? plan_sort(plan) : plan_selection(plan);
  return plan;
}

void TopkPlanner::plan_selection(LongRows& plan) const {
  const int sections = plan.sections.divisor();
  const int k = static_cast<int>(k_);
  const int offer_bits = bits_to_cover(2 * k);
  const int bits =
      thread_bits(std::min(bits_to_cover(sections / 2), std::max(bits_to_fill(rows_) + 1, bits_to_cover(sections / 3))),
                  offer_bits);
  plan.threads = 1 << bits;
  plan.group_bits = std::max(std::min(bits, bits_to_cover(sections + 1) - 1) - std::max(offer_bits, 4), 0);
  plan.capacity = std::max(plan.threads, 4 * k);
  plan.shared_bytes = (k + plan.capacity) * 2 * accumulator_bytes_ + plan.capacity * 4;
}

void TopkPlanner::plan_sort(LongRows& plan) const {
  const int64_t sections = plan.sections.divisor();
  plan.threads = 1 << thread_bits(bits_to_cover(k_ / 4), 0);
  plan.sorted_sections = 2 * k_ < sections ? k_ : sections;
  for (const int64_t keys : {sections, plan.sorted_sections << plan.section_bits}) {
    for (SortedRuns runs = SortedRuns::of(keys);; runs = runs.merged(k_)) {
      plan.list_keys = std::max(plan.list_keys, runs.count * runs.keys);
      if (runs.count == 1) break;
    }
  }
  plan.scratch_bytes += 3 * rows_ * plan.list_keys * 2 * accumulator_bytes_;
}

}  // namespace sumexp::plan
