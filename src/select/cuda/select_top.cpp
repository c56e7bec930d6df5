#include "core/explain.hpp"
#include "rows/cuda/rows.hpp"
#include "runtime/cuda/memory.hpp"
#include "select/cuda/launches.hpp"
#include "select/plan/topk_rows.hpp"

namespace sumexp::gpu {

void select_top(const RowProblem& problem, const Selection& selection, Device device, const Context& context) {
  const DeviceGuard guard(device);
  const plan::DeviceLimits limits = limits_of(device, context);
  note_use(problem, context.stream);
  const auto fits = [&](const RowProblem& slice) {
    return plan::fits_one_topk_plan(slice, selection, limits, context.hints);
  };
  const auto run = [&](const RowProblem& slice) {
    const plan::TopkPlan plan = plan::plan_topk(slice, selection, limits, context.hints);
    const auto* long_rows = std::get_if<plan::LongRows>(&plan);
    std::optional<Tensor> memory;
    if (long_rows != nullptr) memory = scratch(long_rows->scratch_bytes / 8, DType::float64, device, context);
    if (explains(context, "cuda: ", plan)) return;
    const TopkCall call{slice, selection, limits, context.stream};
    if (long_rows == nullptr) return select_in_short_rows(call, std::get<plan::ShortRows>(plan));
    select_in_long_rows(call, *long_rows, memory->data());
  };
  plan::for_each_slice(problem, std::cref(fits), std::cref(run));
}

}  // namespace sumexp::gpu
