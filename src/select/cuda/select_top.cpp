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
    if (explains(context, "cuda: ", plan)) return;
    const TopkCall call{slice, selection, limits, context.stream};
    if (const auto* short_rows = std::get_if<plan::ShortRows>(&plan)) return select_in_short_rows(call, *short_rows);
    const auto& long_rows = std::get<plan::LongRows>(plan);
    select_in_long_rows(call, long_rows, scratch(long_rows.scratch_bytes / 8, DType::float64, device, context).data());
  };
  plan::for_each_slice(problem, std::cref(fits), std::cref(run));
}

}  // namespace sumexp::gpu
