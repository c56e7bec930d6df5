#pragma once

#include "cuda/device/dependent_launch.cuh"
#include "cuda/device/row_merge.cuh"
#include "cuda/device/row_selector.cuh"

namespace sumexp::gpu {

template <class T>
struct TopkArguments {
  TileArguments<T> tiles;
  plan::SelectionPlan selection;
};

template <class Variant, class Key, class T = typename Variant::T>
__global__ void __launch_bounds__(plan::kMaxThreads, sizeof(Key) == 8 ? 2 : 1)
    topk_kernel(const __grid_constant__ TopkArguments<T> arguments) {
  using Selector = RowSelector<Variant, Key>;
  const plan::TilePlan& plan = arguments.tiles.plan;
  const ops::Constants<T>& constants = arguments.tiles.constants;
  const Selection& selection = arguments.selection.selection;
  const int lane = plan.map.lane_of(static_cast<int>(threadIdx.x));
  const int slot = plan.map.slot_of(static_cast<int>(threadIdx.x));
  plan::Tile* const tiles = shared_at<plan::Tile>(0);
  const auto row_of = [&](const plan::Tile& tile) {
    return RowValues<Variant>{plan, tile.origins, plan::position_of(plan, tile.extents, slot)};
  };
  locate_tiles(plan, tiles);
  __syncthreads();
  if (plan.prefetches) prefetch_row(row_of(tiles[0]), lane, arguments.selection.part_places);
  await_previous_kernel();
  if (looks_ahead(plan)) prefetch_row(row_of(tiles[1]), lane, arguments.selection.part_places);

  const TileRow<Variant> row(row_of(tiles[0]), arguments.tiles.settings, constants);
  const ops::Scaling<T>& scaling = row.inputs.scaling;
  const typename Selector::Scanner scanner{arguments.tiles, arguments.selection, row, lane};
  const RowMerger<ops::LogSoftmax, T> merger(plan, lane, slot, scaling);
  auto state = merger.gather(row.values, arguments.selection.parts);
  scanner.for_each_pack(
      arguments.selection.parts == 0 ? 1 : 0, [](int /*entry*/) { return 0; },
      [&](auto /*first*/, int /*count*/, auto& pack) { fold_places(state, pack, scaling, constants); });
  const T own_peak = state.peaks()[0];
  const auto write_value = [&](std::int64_t j, const ops::Place<T>& place) {
    store_floating(row.values.address(kResult, j), plan.dtypes[kResult], 0,
                   ops::topk_value(place, state, row.inputs, constants, selection.log));
  };
  const auto index_at = [&](std::int64_t j) { return row.values.template address<std::int64_t>(kSecondResult, j); };
  if (!selection.renormalize) merger.across_lanes(state);
  Selector(scanner, slot).select(own_peak, [&](std::int64_t j, std::int64_t index, const ops::Place<T>& place) {
    *index_at(j) = index;
    if (!selection.renormalize) write_value(j, place);
  });
  if (!selection.renormalize) return;

  const auto for_each_selected = [&](auto&& body) {
    SUMEXP_NO_UNROLL
    for (std::int64_t j = lane; j < selection.k && row.values.position.exists; j += plan.map.lanes()) {
      ops::Place<T> place[1] = {scanner.place_at(*index_at(j))};
      body(j, place);
    }
  };
  state = state.empty();
  for_each_selected([&](std::int64_t /*j*/, auto& place) { fold_places(state, place, scaling, constants); });
  merger.across_lanes(state);
  for_each_selected([&](std::int64_t j, auto& place) { write_value(j, place[0]); });
}

}  // namespace sumexp::gpu
