#pragma once

#include "rows/cuda/device/lane.cuh"
#include "rows/cuda/device/rough_fold.cuh"
#include "rows/cuda/device/staged_tile.cuh"

namespace sumexp::gpu {

// Rows of any width and form. The lanes of a row fold their staged places, merge, and go over them again to emit.
template <class Variant, class Op = typename Variant::Op, class T = typename Variant::T>
__global__ void __launch_bounds__(Variant::kBoundThreads, Variant::kBoundBlocks)
    lanes_kernel(const __grid_constant__ TileArguments<T> arguments) {
  const plan::TilePlan& plan = arguments.plan;
  const int lane = plan.map.lane_of(static_cast<int>(threadIdx.x));
  const int team = plan.map.team_of(static_cast<int>(threadIdx.x));
  StagedTile<Variant> block(arguments);
  block.run([&](const ops::Constants<T>& constants) {
    // Threads without a row go along, for the sake of the barriers and shuffles.
    SUMEXP_NO_UNROLL
    for (int first_row = 0; first_row < plan.rows; first_row += plan.map.teams) {
      const TileRow<Variant> row(block.values_of(first_row + team), arguments.settings, constants);
      const int places = block.tile().extents[plan::kAxis];
      const plan::Range span = row.visible_among(block.first_place(), places);
      const StagedRow<Variant> staged = block.staged(row.values.position);
      const plan::Range visible = block.ranges().of(first_row + team, span);
      const bool is_solid = Variant::kMayDropMask && block.ranges().is_solid(first_row + team);
      // These lambdas must be inlined early: nvcc 13.0 can loop forever on the address spaces of their captures.
      const auto with_share = [&](auto&& use) SUMEXP_INLINE_LAMBDA {
        const int target = row.target_among(block.first_place(), span.end);
        if constexpr (Variant::kMayDropMask) {
          if (is_solid)
            return use(Lane<Variant, StagedRow<Variant>, true>(arguments, row, staged, lane, visible, target));
        }
        return use(Lane<Variant, StagedRow<Variant>>(arguments, row, staged, lane, visible, target));
      };
      const RowMerger<Op, T> merger(plan, lane, team, row.inputs.scaling);

      auto state = ops::State<Op, T>::empty();
      if (!block.skips_its_row()) {
        const auto fold = [&](auto share) SUMEXP_INLINE_LAMBDA {
          if constexpr (Variant::kTriesRough) {
            return fold_roughly_or_fully<Op>(share, plan.map, row.inputs.scaling);
          } else {
            return share.fold();
          }
        };
        const bool has_states = row.values.has(kStatesIn);
        state = has_states ? merger.gather(row.values, plan::states_to_merge(plan, places)) : with_share(fold);
        block.merge(state, merger, Variant::kTriesRough && !has_states);
      }
      if constexpr (Op::kPicks) __syncwarp();  // another lane may emit over the place that the first one picked
      if (!row.values.position.exists) continue;
      row.conclude(state, constants, lane == 0, block.tile().part, [&](const auto& finished) SUMEXP_INLINE_LAMBDA {
        with_share([&](auto share) SUMEXP_INLINE_LAMBDA { share.emit(finished, state, places); });
      });
    }
  });
}

}  // namespace sumexp::gpu
