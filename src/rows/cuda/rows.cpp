#include "rows/cuda/rows.hpp"

#include <array>

#include "rows/cuda/row_kernels.hpp"
#include "rows/cuda/tile_arguments.hpp"
#include "rows/plan/recent_plans.hpp"
#include "rows/plan/row_plan.hpp"
#include "rows/row_ops.hpp"
#include "runtime/cuda/memory.hpp"
#include "runtime/cuda/runtime.hpp"

namespace sumexp::gpu {
namespace {

const void* kernel_for(const RowProblem& problem, const plan::TilePlan& tiles) {
  const DType accumulator = problem.accumulator;
  // A launch that only merges reads no places, so their form is no matter.
  const plan::KernelForm form = tiles.parts != plan::Parts::of_states
                                    ? plan::form_of(problem)
                                    : plan::KernelForm{accumulator, accumulator, accumulator, plan::kSpans};
  return ops::visit(problem.op, [&]<class Op>(Op) {
    using enum plan::KernelKind;
    constexpr std::array kFinders = {row_kernel<Op, lanes>, row_kernel<Op, looping>, row_kernel<Op, narrow>,
                                     row_kernel<Op, direct>, row_kernel<Op, stream>};
    return kFinders.at(static_cast<int>(tiles.kernel))(form);
  });
}

LaunchShape shape_of(const plan::TilePlan& tiles) {
  return {static_cast<unsigned>(tiles.blocks), tiles.map.threads, tiles.shared_bytes,
          tiles.parts == plan::Parts::cluster ? tiles.tile_counts[plan::kAxis].divisor() : 1};
}

void launch_tiles(const RowProblem& problem, const plan::TilePlan& tiles, const plan::DeviceLimits& limits,
                  CUstream_st* stream) {
  const auto launch_with = [&]<class T>(T) {
    const auto launch_as = [&](const auto& arguments) {
      launch(kernel_for(problem, tiles), &arguments, shape_of(tiles), limits, stream);
    };
    is_staged(tiles.kernel) ? launch_as(TileArguments<T>(problem, tiles))
                            : launch_as(LaunchArguments<T>(problem, tiles));
  };
  problem.accumulator == DType::float64 ? launch_with(double{}) : launch_with(float{});
}

}  // namespace

void note_use(const RowProblem& problem, CUstream_st* stream) {
  std::array<const void*, kSlots + 2> pointers{problem.settings.class_weight.data, problem.settings.divisor.data};
  for (int slot = 0; slot < kSlots; ++slot) pointers.at(slot + 2) = problem.operands.at(slot).data;
  note_use(pointers, stream);
}

void run_rows(const RowProblem& problem, Device device, const Context& context) {
  const DeviceGuard guard(device);
  const plan::DeviceLimits limits = limits_of(device, context);
  if (context.explanation != nullptr) {
    *context.explanation += plan::RowPlan(problem, limits, context.hints).describe();
  }
  thread_local plan::RecentPlans recent;
  plan::Launches* launches = recent.find(problem, limits, context.hints);
  if (launches == nullptr) launches = &recent.keep(plan::RowPlan(problem, limits, context.hints).launches());
  std::optional<Tensor> memory;
  if (launches->scratch_bytes() > 0) memory = scratch(launches->scratch_bytes(), DType::uint8, device, context);
  if (context.explanation != nullptr) return;
  note_use(problem, context.stream);
  launches->for_each(problem, memory ? memory->data() : nullptr,
                     [&](const plan::TilePlan& tiles) { launch_tiles(problem, tiles, limits, context.stream); });
}

}  // namespace sumexp::gpu
