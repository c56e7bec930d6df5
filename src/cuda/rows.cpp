#include "cuda/rows.hpp"

#include "cuda/instances/row_kernels.hpp"
#include "cuda/memory.hpp"
#include "cuda/tile_arguments.hpp"
#include "cuda/tiles.hpp"
#include "ops/row_ops.hpp"
#include "plan/recent_plans.hpp"
#include "plan/row_plan.hpp"

namespace sumexp::gpu {
namespace {

const void* kernel_for(const RowProblem& problem, const plan::TilePlan& tiles) {
  const DType accumulator = problem.accumulator;
  // A launch that only merges reads no places, so their form is no matter.
  const plan::KernelForm form = tiles.parts != plan::Parts::of_states
                                    ? plan::form_of(problem)
                                    : plan::KernelForm{accumulator, accumulator, accumulator, plan::kSpans};
  return ops::visit(problem.op, [&]<class Op>(Op) {
    using enum plan::Kernel;
    return tiles.kernel == lanes    ? row_kernel<Op, lanes>(form)
           : tiles.kernel == narrow ? row_kernel<Op, narrow>(form)
                                    : row_kernel<Op, direct>(form);
  });
}

}  // namespace

void launch_tiles(const RowProblem& problem, const plan::TilePlan& tiles, const plan::DeviceLimits& limits,
                  CUstream_st* stream) {
  const auto launch_with = [&]<class T>(T) {
    const TileArguments<T> arguments(problem, tiles);
    launch(kernel_for(problem, tiles), &arguments, shape_of(tiles), limits, stream);
  };
  problem.accumulator == DType::float64 ? launch_with(double{}) : launch_with(float{});
}

void run_rows(const RowProblem& problem, Device device, const Context& context) {
  const DeviceGuard guard(device);
  const plan::DeviceLimits limits = limits_of(device, context);
  if (context.explanation != nullptr) {
    *context.explanation += plan::RowPlan(problem, limits, context.hints).describe();
    return;
  }
  note_use(problem, context.stream);
  thread_local plan::RecentPlans recent;
  if (const plan::TilePlan* tiles = recent.find(problem, context.hints, device.index)) {
    return launch_tiles(problem, *tiles, limits, context.stream);
  }
  const plan::RowPlan plan(problem, limits, context.hints);
  if (plan.is_single_launch()) {
    plan.for_each_launch(nullptr, [](const plan::TilePlan& tiles) { recent.keep(tiles); });
  }
  std::optional<Tensor> states;
  if (const std::int64_t values = plan.scratch_values()) states = scratch(values, problem.accumulator, device, context);
  plan.for_each_launch(states ? states->data() : nullptr,
                       [&](const plan::TilePlan& tiles) { launch_tiles(problem, tiles, limits, context.stream); });
}

}  // namespace sumexp::gpu
