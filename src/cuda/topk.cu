#include "cuda/device/dependent_launch.cuh"
#include "cuda/device/row_merge.cuh"
#include "cuda/device/row_selector.cuh"
#include "cuda/memory.hpp"
#include "cuda/rows.hpp"
#include "cuda/tiles.hpp"
#include "ops/row_ops.hpp"

namespace sumexp::gpu {
namespace {

template <class T>
struct TopkArguments {
  TileArguments<T> tiles;
  plan::SelectionPlan selection;
};

template <class T, class Key>
__global__ void __launch_bounds__(plan::kMaxThreads) topk_kernel(const __grid_constant__ TopkArguments<T> arguments) {
  using State = ops::State<ops::LogSoftmax, T>;
  const auto& [constants, settings, plan] = arguments.tiles;
  const Selection& selection = arguments.selection.selection;
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = plan.map.lane_of(thread);
  const int slot = plan.map.slot_of(thread);
  plan::Tile& tile = *shared_at<plan::Tile>(0);
  locate_tile(plan, tile);
  await_previous_kernel();
  __syncthreads();

  const RowValues<TopkVariant<T>> values{plan, tile.origins, plan::position_of(plan, tile.extents, slot)};
  const ops::RowExtent extent = ops::read_extent(values, settings);
  const ops::RowInputs<T> inputs = ops::read_inputs(values, extent, settings, constants);
  const GlobalRow<T> row{arguments.tiles, values, extent.length, inputs.scaling};
  const RowMerger<ops::LogSoftmax, T> merger(plan.map, lane, slot, inputs.scaling);
  State state = merger.gather(selection.renormalize ? 0 : arguments.selection.parts, lane, plan.map.lanes(),
                              [&](int i) { return *reinterpret_cast<const State*>(values.address(kStatesIn, i)); });
  RowSelector<T, Key>(row, arguments.selection, lane, slot).select();

  const auto for_each_selected = [&](auto&& body) {
    SUMEXP_NO_UNROLL
    for (std::int64_t j = lane; j < selection.k && values.position.exists; j += plan.map.lanes()) {
      const std::int64_t index[1] = {*reinterpret_cast<const std::int64_t*>(values.address(kSecondResult, j))};
      ops::Place<T> place[1];
      row.load(index, place);
      body(j, place);
    }
  };
  if (selection.renormalize) {
    for_each_selected([&](std::int64_t, auto& place) { fold_places(state, place, inputs.scaling, constants); });
  }
  merger.across_lanes(state, shared_at<State>(plan.states_offset));
  for_each_selected([&](std::int64_t j, auto& place) {
    store_floating(values.address(kResult, j), plan.dtypes[kResult], 0,
                   ops::topk_value(place[0], state, inputs, constants, selection.log));
  });
}

template <class T, class Key>
void launch_selection(const RowProblem& problem, const plan::TopkLaunch& planned, const plan::DeviceLimits& limits,
                      CUstream_st* stream) {
  const TopkArguments<T> arguments{{ops::constants_for<T>(problem), problem.settings, planned.tiles},
                                   planned.selection};
  launch(topk_kernel<T, Key>, arguments, shape_of(planned.tiles), limits, stream);
}

}  // namespace

void select_top(const RowProblem& problem, const Selection& selection, Device device, const Context& context) {
  const DeviceGuard guard(device);
  const plan::DeviceLimits limits = limits_of(device, context);
  note_use(problem, context.stream);
  const plan::RowPlan fold(problem, limits, plan::topk_fold_hints(problem, selection, context.hints));
  if (context.explanation != nullptr) {
    *context.explanation += fold.describe() + "  then top-k selection\n";
    return;
  }
  const Tensor states = scratch(problem.rows.product() * fold.geometry().parts * ops::state_fields(problem.op),
                                problem.accumulator, device, context);
  launch_tiles(problem, fold.partial_states(states.data()), limits, context.stream);
  const plan::TopkLaunch planned = plan::plan_selection(problem, selection, fold, states.data(), limits);
  const auto launcher = problem.accumulator == DType::float64 ? launch_selection<double, __uint128_t>
                        : planned.selection.wide_keys         ? launch_selection<float, __uint128_t>
                                                              : launch_selection<float, std::uint64_t>;
  launcher(problem, planned, limits, context.stream);
}

}  // namespace sumexp::gpu
