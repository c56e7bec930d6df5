#pragma once

#include "rows/cuda/device/lane.cuh"
#include "rows/cuda/device/row_merge.cuh"

namespace sumexp::gpu {

// Reads packs of a row's places from global memory, as StagedRow does from shared memory.
template <class Variant>
struct StreamedRow {
  static constexpr bool kIsStaged = false;
  const RowValues<Variant>& values;

  template <class Stored, int N, bool kGroups, class Keep>
  __device__ __forceinline__ void fetch(Slot slot, int place, Keep&& keep) const {
    std::byte* address = values.address(slot, static_cast<unsigned>(place));
#pragma unroll
    for (int i = 0; i < N; ++i, address += values.lane_step(slot)) keep(i, *as_global<Stored>(address));
  }
};

// Tall columns with nothing to emit. Staging them would cost more instructions than their bytes leave time for.
template <class Variant, class Op = typename Variant::Op, class T = typename Variant::T>
__global__ void __launch_bounds__(Variant::kBoundThreads, Variant::kBoundBlocks)
    stream_kernel(const __grid_constant__ LaunchArguments<T> arguments) {
  const plan::LaunchPlan& plan = arguments.plan;
  const int lane = plan.map.lane_of(static_cast<int>(threadIdx.x));
  const int team = plan.map.team_of(static_cast<int>(threadIdx.x));
  const plan::DirectRow own = plan::locate_directly(plan, static_cast<int>(blockIdx.x), team);
  const std::int64_t first_place = std::int64_t{own.part} * plan.extents[plan::kAxis];
  ClusterMailbox& mailbox = open_mailbox<ops::State<Op, T>>(plan);
  await_previous_kernel();
  if (plan.parts == plan::Parts::cluster) ClusterMailbox::announce();

  const ops::Constants<T> constants = call_constants<Op>(arguments);
  const TileRow<Variant> row(RowValues<Variant>{plan, plan.data, own.position, own.part}, arguments.settings,
                             constants);
  const plan::Range visible = row.visible_among(first_place, own.places);
  const StreamedRow<Variant> source{row.values};
  auto state = Lane<Variant, StreamedRow<Variant>>(arguments, row, source, lane, visible,
                                                   row.target_among(first_place, visible.end))
                   .fold();
  RowMerger<Op, T>(plan, lane, team, row.inputs.scaling).across_lanes_and_blocks(state, mailbox);
  if (own.position.exists) row.conclude(state, constants, lane == 0, own.part, [](const auto& /*finished*/) {});
}

}  // namespace sumexp::gpu
