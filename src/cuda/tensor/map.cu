#include "core/explain.hpp"
#include "cuda/map.hpp"
#include "cuda/memory.hpp"
#include "cuda/runtime.hpp"
#include "cuda/tensor/map_kernels.cuh"

namespace sumexp::gpu {
namespace {

using MapKernel = void (*)(plan::MapArguments);

MapKernel kernel_for(const plan::MapPlan& plan, Arithmetic arithmetic) {
  if (plan.strategy == plan::MapStrategy::squares) {
    return plan.width == 8   ? copy_squares<std::uint16_t>
           : plan.width == 4 ? copy_squares<std::uint32_t>
                             : copy_squares<std::uint64_t>;
  }
  return visit_arithmetic(arithmetic, [&]<class C>(C) -> MapKernel {
    if (plan.strategy == plan::MapStrategy::tiles) return map_tiles<C>;
    if constexpr (sizeof(C) == 4) {
      return plan.width == 8 ? map_vectors<C, 8> : map_vectors<C, 4>;
    } else {
      return map_vectors<C, 2>;
    }
  });
}

}  // namespace

void run_map(const MapProblem& problem, Device device, const Context& context) {
  const DeviceGuard guard(device);
  const plan::DeviceLimits limits = limits_of(device, context);
  note_use({problem.operands[0].data, problem.operands[1].data, problem.operands[2].data}, context.stream);
  plan::for_each_part(problem, [&](const MapProblem& part) {
    const plan::MapPlan plan = plan::plan_map(part, context.hints);
    if (explains(context, "elementwise on ", device, ": ", plan)) return;
    launch(kernel_for(plan, part.arithmetic), plan.arguments, {plan.blocks, plan.threads, plan.shared_bytes}, limits,
           context.stream);
  });
}

}  // namespace sumexp::gpu
