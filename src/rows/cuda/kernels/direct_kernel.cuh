#pragma once

#include "rows/cuda/device/held_places.cuh"
#include "rows/cuda/device/row_merge.cuh"
#include "runtime/cuda/dependent_launch.cuh"

namespace sumexp::gpu {

// Small problems, whose time is latency. Each thread holds a few places straight from global memory, so few
// instructions and barriers lie between the first read and the last write. It also serves launches that only merge.
template <class Variant, class Op = typename Variant::Op, class T = typename Variant::T>
__global__ void __launch_bounds__(plan::kMaxThreads, sizeof(T) == 8 || Op::kOperands > 0 ? 1 : 2)
    direct_kernel(const __grid_constant__ LaunchArguments<T> arguments) {
  if (has_nothing_to_do<Op>(arguments)) return;
  const plan::LaunchPlan& plan = arguments.plan;
  const plan::ThreadMap& map = plan.map;
  const int lane = map.lane_of(static_cast<int>(threadIdx.x));
  const int team = map.team_of(static_cast<int>(threadIdx.x));
  const plan::DirectRow own = plan::locate_directly(plan, static_cast<int>(blockIdx.x), team);
  const std::int64_t first_place = std::int64_t{own.part} * plan.extents[plan::kAxis];
  const bool only_merges = plan.parts == plan::Parts::of_states;
  ClusterMailbox& mailbox = open_mailbox<ops::State<Op, T>>(plan);
  const RowValues<Variant> values{plan, plan.data, own.position, own.part};
  if (only_merges) admit_next_kernel();
  if (!plan.rereads && plan.prefetches) prefetch_row(values, lane, own.places);
  if (!plan.rereads) await_previous_kernel();
  if (plan.parts == plan::Parts::cluster) ClusterMailbox::announce();

  HeldPlaces<Variant> held(arguments, values, lane, only_merges ? 0 : own.places);
  const ops::Constants<T> constants = call_constants<Op>(arguments);
  const TileRow<Variant> row(values, arguments.settings, constants);
  const plan::Range visible = row.visible_among(first_place, own.places);
  held.hide_outside(visible, row.target_among(first_place, visible.end));
  if (plan.rereads) await_previous_kernel();

  const RowMerger<Op, T, true> merger(plan, lane, team, row.inputs.scaling);
  auto state = plan.has(kStatesIn) ? merger.gather(values, plan::states_to_merge(plan, own.places)) : held.fold(row);
  merger.across_lanes_and_blocks(state, mailbox);
  if (!own.position.exists) return;
  row.conclude(state, constants, lane == 0, own.part, [&](const auto& finished) { held.emit(row, finished, state); });
}

}  // namespace sumexp::gpu
