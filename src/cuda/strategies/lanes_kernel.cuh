#pragma once

#include "cuda/device/lane.cuh"
#include "cuda/device/staged_tile.cuh"

namespace sumexp::gpu {

// Blocks of the largest size that a multiprocessor should hold, which sets the registers that a thread may use.
template <class Variant>
inline constexpr int kResidentBlocks = sizeof(typename Variant::T) == 8 ? 1 : 2;

// Rows of any width and form. The lanes of a row fold their staged places, merge, and go over them again to emit.
template <class Variant, class Op = typename Variant::Op, class T = typename Variant::T>
__global__ void __launch_bounds__(plan::kMaxThreads, kResidentBlocks<Variant>)
    lanes_kernel(const __grid_constant__ TileArguments<T> arguments) {
  const plan::TilePlan& plan = arguments.plan;
  const int lane = plan.map.lane_of(static_cast<int>(threadIdx.x));
  const int slot = plan.map.slot_of(static_cast<int>(threadIdx.x));
  StagedTile<Variant> block(arguments);
  block.run([&](const ops::Constants<T>& constants) {
    // Threads without a row go along, for the sake of the barriers and shuffles.
    SUMEXP_NO_UNROLL
    for (int first_row = 0; first_row < plan.rows; first_row += plan.map.slots()) {
      const TileRow<Variant> row(block.values_of(first_row + slot), arguments.settings, constants);
      const int places = block.tile().extents[plan::kAxis];
      const int kept = row.places_kept(block.first_place(), places);
      const StagedRow<Variant> staged = block.staged(row.values.position);
      Lane<Variant> share(arguments, row, staged, lane, block.staged_range(first_row + slot, kept),
                          row.target_among(block.first_place(), kept));
      const RowMerger<Op, T> merger(plan, lane, slot, row.inputs.scaling);

      auto state = plan.has(kStatesIn) ? merger.gather(row.values, plan::states_to_merge(plan, places)) : share.fold();
      merger.across_lanes_and_blocks(state, block.mailbox());
      if constexpr (Op::kPicks) __syncwarp();  // another lane may emit over the place that the first one picked
      if (!row.values.position.exists) continue;
      row.conclude(state, constants, lane == 0, block.tile().part,
                   [&](const auto& finished) { share.emit(finished, state, places); });
    }
  });
}

}  // namespace sumexp::gpu
