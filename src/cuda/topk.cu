#include "cuda/memory.hpp"
#include "cuda/rows.hpp"
#include "cuda/strategies/topk_kernel.cuh"
#include "cuda/tiles.hpp"
#include "ops/row_ops.hpp"

namespace sumexp::gpu {
namespace {

template <class Input, unsigned kFeatures, class Key = std::uint64_t>
void launch_selection(const RowProblem& problem, const plan::TopkLaunch& planned, const plan::DeviceLimits& limits,
                      CUstream_st* stream) {
  using Chosen = Variant<ops::LogSoftmax, Input, kFeatures>;
  const TopkArguments<typename Chosen::T> arguments{{problem, planned.tiles}, planned.selection};
  launch(topk_kernel<Chosen, Key>, arguments, shape_of(planned.tiles), limits, stream);
}

auto launcher_for(const plan::KernelForm& form, bool wide_keys) {
  if (form.accumulator == DType::float64) return &launch_selection<double, plan::kAnything, __uint128_t>;
  if (wide_keys) return &launch_selection<float, plan::kAnything, __uint128_t>;
  if (!form.needs_only(plan::kSpans)) return &launch_selection<float, plan::kAnything>;
  if (form.input == DType::float16) return &launch_selection<Float16, plan::kSpans>;
  if (form.input == DType::bfloat16) return &launch_selection<BFloat16, plan::kSpans>;
  return &launch_selection<float, plan::kSpans>;
}

}  // namespace

void select_top(const RowProblem& problem, const Selection& selection, Device device, const Context& context) {
  const DeviceGuard guard(device);
  const plan::DeviceLimits limits = limits_of(device, context);
  const std::optional<plan::RowPlan> fold = plan::plan_topk_fold(problem, selection, limits, context.hints);
  if (context.explanation != nullptr) {
    const plan::TilePlan tiles = plan::plan_selection(problem, selection, fold, nullptr, limits).tiles;
    *context.explanation += (fold ? fold->describe() : "") + "cuda: top-k selection, " + std::to_string(tiles.blocks) +
                            " blocks of " + std::to_string(tiles.map.threads) + " threads, " +
                            std::to_string(tiles.map.lanes()) + " a row\n";
    return;
  }
  note_use(problem, context.stream);
  std::optional<Tensor> states;
  if (fold) {
    states = scratch(problem.rows.product() * fold->geometry().parts * ops::state_fields(problem.op),
                     problem.accumulator, device, context);
    launch_tiles(problem, fold->partial_states(states->data()), limits, context.stream);
  }
  const plan::TopkLaunch planned =
      plan::plan_selection(problem, selection, fold, states ? states->data() : nullptr, limits);
  launcher_for(plan::form_of(problem), planned.selection.wide_keys)(problem, planned, limits, context.stream);
}

}  // namespace sumexp::gpu
