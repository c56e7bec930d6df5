#include "plan/tiles.hpp"

#include <algorithm>
#include <limits>

#include "core/fail.hpp"
#include "core/layout.hpp"
#include "ops/row_ops.hpp"
#include "plan/staging.hpp"

namespace sumexp::plan {
namespace {

void cut_into_tiles(TilePlan& plan, const RowProblem& problem, const Geometry& geometry) {
  plan.grid_rank = std::max(problem.rows.size() + 1, kTileDims);
  std::int64_t blocks = 1;
  for (int d = 0; d < plan.grid_rank; ++d) {
    const std::int64_t total = extent_of(problem, d);
    const std::int64_t extent = d < kTileDims ? geometry.extents[d] : 1;
    const std::int64_t tiles = d == kAxis ? geometry.parts : ceil_div(total, extent);
    blocks *= tiles;
    if (blocks > std::numeric_limits<int>::max()) fail(ErrorKind::value, "the layout needs more than 2^31 blocks");
    plan.grid[d] = FastDivisor(tiles);
    if (d < kTileDims) {
      plan.extents[d] = geometry.extents[d];
      plan.last_extents[d] = static_cast<int>(total - (tiles - 1) * extent);
    }
  }
  plan.blocks = static_cast<int>(blocks);
  plan.inner_rows = FastDivisor(plan.extents[kInner]);
  plan.rows = plan.extents[kInner] * plan.extents[kOuter];
}

void bind_operands(TilePlan& plan, const RowProblem& problem) {
  for (int slot = 0; slot < kSlots; ++slot) {
    if (!problem.operands[slot] && !(slot == kQuery && problem.settings.causal)) continue;
    plan.present |= 1U << slot;
    plan.data[slot] = static_cast<std::byte*>(problem.operands[slot].data);
    plan.dtypes[slot] = problem.operands[slot].dtype;
    if (slot < kStagedSlots) plan.staging[slot].element_bytes = size_of(plan.dtypes[slot]);
    for (int d = 0; d < plan.grid_rank; ++d) {
      const std::int64_t stride = byte_stride(problem, slot, d);
      if (d < kTileDims) plan.strides[d][slot] = stride;
      plan.grid_strides[d][slot] = d < kTileDims ? stride * plan.extents[d] : stride;
    }
  }
  // A part writes one state, and reads all of them unless they are what the parts share out.
  plan.grid_strides[kAxis][kStatesOut] = plan.parts == Parts::cluster ? 0 : plan.strides[kAxis][kStatesOut];
  if (plan.parts != Parts::of_states) plan.grid_strides[kAxis][kStatesIn] = 0;
  plan.states_in = static_cast<int>(std::min<std::int64_t>(problem.states_in, std::numeric_limits<int>::max()));
}

// Room for each row's state from each of its warps, and from each block of a cluster.
void reserve_states(TilePlan& plan, const RowProblem& problem) {
  const ThreadMap& map = plan.map;
  const int between_warps = map.warp_lane_bits < map.lane_bits ? map.threads >> map.warp_lane_bits : 0;
  const int states =
      plan.parts == Parts::cluster ? between_warps + map.slots() * plan.grid[kAxis].divisor() : between_warps;
  plan.states_offset = kHeaderBytes;
  plan.shared_bytes =
      kHeaderBytes + round_up(states * ops::state_fields(problem.op) * size_of(problem.accumulator), kChunkBytes);
}

// Not where some of the reads, or all, may turn out to be needless.
bool may_prefetch(const TilePlan& plan, const RowProblem& problem, const DeviceLimits& limits) {
  return limits.has_sm90_features && !plan.clips && !problem.settings.skip_if_unit_upstream;
}

}  // namespace

TilePlan plan_grid(const RowProblem& problem, const Geometry& geometry, Parts parts) {
  TilePlan plan;
  plan.map = geometry.map;
  plan.kernel = geometry.kernel;
  plan.parts = parts;
  cut_into_tiles(plan, problem, geometry);
  bind_operands(plan, problem);
  reserve_states(plan, problem);
  return plan;
}

TilePlan plan_tiles(const RowProblem& problem, const Geometry& geometry, Parts parts, const DeviceLimits& limits) {
  TilePlan plan = plan_grid(problem, geometry, parts);
  if (plan.kernel != Kernel::direct && problem.width > 0) plan_staging(plan, problem, geometry, limits);
  const std::int64_t bytes = problem.width * problem.rows.product() * size_of(problem.lead().dtype);
  plan.prefetches = may_prefetch(plan, problem, limits) && bytes <= limits.l2_bytes / 3;
  return plan;
}

void look_ahead(TilePlan& plan, const RowProblem& problem, const DeviceLimits& limits) {
  if (!may_prefetch(plan, problem, limits) || plan.prefetches || plan.kernel == Kernel::direct) return;
  const int resident =
      std::min(limits.shared_bytes_per_multiprocessor / plan.shared_bytes, kResidentThreads / plan.map.threads);
  plan.lookahead = limits.l2_bytes / 16 / plan.shared_bytes;
  plan.first_lookout = std::max(resident * limits.multiprocessors - plan.lookahead, 0);
}

}  // namespace sumexp::plan
