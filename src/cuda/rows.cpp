#include "cuda/rows.hpp"

#include "cuda/instances/tile_kernels.hpp"
#include "cuda/memory.hpp"
#include "cuda/tile_arguments.hpp"
#include "cuda/tiles.hpp"
#include "ops/row_ops.hpp"
#include "plan/row_plan.hpp"

namespace sumexp::gpu {
namespace {

std::optional<DType> plain_storage(const RowProblem& problem) {
  const RowSettings& settings = problem.settings;
  if (problem[kBias] || problem[kMask] || problem[kTemperature] || problem[kLengths] || settings.causal ||
      settings.softcap != 0 || settings.length < problem.width) {
    return {};
  }
  for (const Slot slot : {kFirst, kSecond, kOut}) {
    if (problem[slot] && problem[slot].dtype != problem.lead().dtype) return {};
  }
  return problem.lead().dtype;
}

}  // namespace

void launch_tiles(const RowProblem& problem, const plan::TilePlan& tiles, const plan::DeviceLimits& limits,
                  CUstream_st* stream) {
  const void* kernel = ops::visit(
      problem.op, [&]<class Op>(Op) { return tile_kernel_for<Op>(problem.accumulator, plain_storage(problem)); });
  const auto launch_with = [&]<class T>(T) {
    const TileArguments<T> arguments{ops::constants_for<T>(problem), problem.settings, tiles};
    launch(kernel, &arguments, shape_of(tiles), limits, stream);
  };
  problem.accumulator == DType::float64 ? launch_with(double{}) : launch_with(float{});
}

void run_rows(const RowProblem& problem, Device device, const Context& context) {
  const DeviceGuard guard(device);
  const plan::DeviceLimits limits = limits_of(device, context);
  const plan::RowPlan plan(problem, limits, context.hints);
  if (context.explanation != nullptr) {
    *context.explanation += plan.describe();
    return;
  }
  note_use(problem, context.stream);
  std::optional<Tensor> states;
  if (const std::int64_t values = plan.scratch_values()) states = scratch(values, problem.accumulator, device, context);
  plan.for_each_launch(states ? states->data() : nullptr,
                       [&](const plan::TilePlan& tiles) { launch_tiles(problem, tiles, limits, context.stream); });
}

}  // namespace sumexp::gpu
