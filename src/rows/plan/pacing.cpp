#include "rows/plan/pacing.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/layout.hpp"
#include "rows/plan/geometry.hpp"
#include "rows/plan/tile_shape.hpp"

namespace sumexp::plan {
namespace {

// A launch that may skip some of its reads, or all, does not prefetch them.
bool may_prefetch(const TilePlan& plan, const RowProblem& problem, const DeviceLimits& limits) {
  return limits.has_sm90_features && !plan.clips && !problem.settings.skip_if_unit_upstream;
}

// How many blocks run at once on the whole GPU. The narrow kernel uses fewer registers than it may.
int resident_blocks(const TilePlan& plan, const RowProblem& problem, const DeviceLimits& limits) {
  constexpr int kMostBlocks = 16;  // a multiprocessor, on any chip
  const int threads = resident_threads(plan.kernel == KernelKind::narrow ? KernelKind::lanes : plan.kernel,
                                       size_of(problem.accumulator));
  const int by_memory = limits.shared_bytes_per_multiprocessor / round_up(plan.shared_bytes + kReservedBytes, 256);
  return std::clamp(std::min(by_memory, threads / plan.map.threads), 1, kMostBlocks) * limits.multiprocessors;
}

// Takes the tiles along a row dimension one after another. A row's parts stay together if they merge.
void take_first(TilePlan& plan, int dim) {
  const int together = plan.merges_parts() ? plan.tile_counts[kAxis].divisor() : 1;
  std::int64_t between = 1;
  for (int d = kAxis; d < dim; ++d) between *= plan.tile_counts[d].divisor();
  if (between == together) return;
  plan.sharers = plan.tile_counts[dim];
  plan.between = FastDivisor(between / together);
  plan.together = FastDivisor(together);
}

// Tiles should follow each other if they share lines of memory, or a mask or bias that would leave the cache meanwhile.
void order_for_reuse(TilePlan& plan, const RowProblem& problem, const DeviceLimits& limits) {
  const auto distance = [&](int d) { return std::abs(byte_stride(problem, lead_slot(problem), d)); };
  if (takes_columns(problem) && plan.tile_counts[kInner].divisor() > 1) return take_first(plan, kInner);
  if (plan.rank > kTileDims && distance(kTileDims) < distance(kOuter)) return take_first(plan, kTileDims);
  for (const Slot slot : {kBias, kMask}) {
    if (!problem[slot] || problem[slot].axis_stride == 0) continue;
    std::int64_t bytes = problem.width * size_of(problem.lead().dtype);
    for (int d = kInner; d < plan.rank; bytes *= extent_of(problem, d++)) {
      if (byte_stride(problem, slot, d) != 0 || plan.tile_counts[d].divisor() == 1) continue;
      if (bytes > limits.l2_bytes / 16) return take_first(plan, d);
      break;
    }
  }
}

// The first blocks start at once, with as many bytes as keep memory busy. Writes soon take a share of it.
void stagger(TilePlan& plan, const RowProblem& problem, const DeviceLimits& limits) {
  constexpr float kLatencyCycles = 1200;
  const int bytes = plan.rows * plan.extents[kAxis] * input_bytes(problem);
  const float cycles = static_cast<float>(bytes) / limits.bytes_a_cycle;
  plan.staggered_begin = static_cast<int>(kLatencyCycles / cycles);
  plan.staggered_end = resident_blocks(plan, problem, limits);
  plan.cycles_a_block = cycles * (problem[kOut] ? 1.4F : 0.9F);
}

}  // namespace

void pace(TilePlan& plan, const RowProblem& problem, const DeviceLimits& limits) {
  const bool is_small = fits_the_cache(problem, limits);
  plan.prefetches = is_small && may_prefetch(plan, problem, limits);
  if (is_small) return;
  order_for_reuse(plan, problem, limits);
  if (is_staged(plan.kernel) && limits.has_sm90_features && limits.bytes_a_cycle > 0) stagger(plan, problem, limits);
}

void look_ahead(TilePlan& plan, const RowProblem& problem, const DeviceLimits& limits) {
  // Asking for unaligned runs line by line costs more than it gains.
  const Staging& lead = plan.staging[lead_slot(problem)];
  const bool is_cheap = lead.method == CopyMethod::bulk || lead.aligned;
  if (!may_prefetch(plan, problem, limits) || plan.prefetches || !is_cheap) return;
  plan.lookahead = limits.l2_bytes / 16 / plan.shared_bytes;
  plan.first_prefetching = std::max(resident_blocks(plan, problem, limits) - plan.lookahead, 0);
}

void limit_blocks(TilePlan& plan, const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints) {
  const int resident = resident_blocks(plan, problem, limits);
  const int cluster = plan.parts == Parts::cluster ? plan.tile_counts[kAxis].divisor() : 1;
  plan.blocks =
      std::max(std::min({plan.tiles, resident, hints.blocks > 0 ? hints.blocks : resident}) / cluster, 1) * cluster;
}

}  // namespace sumexp::plan
