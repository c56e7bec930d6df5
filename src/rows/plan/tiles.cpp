#include "rows/plan/tiles.hpp"

#include <algorithm>
#include <limits>

#include "core/fail.hpp"
#include "core/layout.hpp"
#include "rows/plan/pacing.hpp"
#include "rows/row_ops.hpp"

namespace sumexp::plan {
namespace {

void cut_into_tiles(TilePlan& plan, const RowProblem& problem, const Geometry& geometry) {
  plan.rank = std::max(problem.rows.size() + 1, kTileDims);
  std::int64_t blocks = 1;
  for (int d = 0; d < plan.rank; ++d) {
    const std::int64_t total = extent_of(problem, d);
    const std::int64_t extent = d < kTileDims ? geometry.extents[d] : 1;
    const std::int64_t tiles = d == kAxis ? geometry.parts : ceil_div(total, extent);
    blocks *= tiles;
    if (blocks > std::numeric_limits<int>::max()) fail(ErrorKind::value, "the layout needs more than 2^31 blocks");
    plan.tile_counts[d] = FastDivisor(tiles);
    if (d < kTileDims) {
      plan.extents[d] = geometry.extents[d];
      plan.last_extents[d] = static_cast<int>(total - (tiles - 1) * extent);
    }
  }
  plan.tiles = plan.blocks = static_cast<int>(blocks);
  plan.inner_rows = FastDivisor(plan.extents[kInner]);
  plan.rows = plan.extents[kInner] * plan.extents[kOuter];
}

void bind_operands(TilePlan& plan, const RowProblem& problem) {
  for (int slot = 0; slot < kSlots; ++slot) {
    if (!problem.has(static_cast<Slot>(slot))) continue;
    plan.present |= 1U << slot;
    plan.data[slot] = static_cast<std::byte*>(problem.operands[slot].data);
    plan.dtypes[slot] = problem.operands[slot].dtype;
    if (slot < kStagedSlots) plan.staging[slot].element_bytes = size_of(plan.dtypes[slot]);
    for (int d = 0; d < plan.rank; ++d) {
      const std::int64_t stride = byte_stride(problem, slot, d);
      if (d < kTileDims) plan.strides[d][slot] = stride;
      (d == kAxis ? plan.part_strides : plan.row_strides[d - 1])[slot] =
          d < kTileDims ? stride * plan.extents[d] : stride;
    }
  }
  // A part writes one state, and reads all of them unless they are what the parts share out.
  plan.part_strides[kStatesOut] = plan.parts == Parts::cluster ? 0 : plan.strides[kAxis][kStatesOut];
  if (plan.parts != Parts::of_states) plan.part_strides[kStatesIn] = 0;
  plan.states_in = static_cast<int>(std::min<std::int64_t>(problem.states_in, std::numeric_limits<int>::max()));
}

// Room for each row's state from each of its warps, and from each block of a cluster.
void reserve_states(TilePlan& plan, const RowProblem& problem) {
  const ThreadMap& map = plan.map;
  const int states =
      map.posted_states() + (plan.parts == Parts::cluster ? map.teams * plan.tile_counts[kAxis].divisor() : 0);
  plan.states_offset = kHeaderBytes;
  plan.shared_bytes =
      kHeaderBytes + round_up(states * ops::state_fields(problem.op) * size_of(problem.accumulator), kPacketBytes);
}

}  // namespace

TilePlan plan_launch(const RowProblem& problem, const Geometry& geometry, Parts parts) {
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
  TilePlan plan = plan_launch(problem, geometry, parts);
  if (is_staged(plan.kernel) && problem.width > 0) plan_staging(plan, problem, geometry, limits);
  pace(plan, problem, limits);
  return plan;
}

}  // namespace sumexp::plan
