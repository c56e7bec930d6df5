#include <array>
#include <bit>

#include "core/explain.hpp"
#include "runtime/cuda/memory.hpp"
#include "runtime/cuda/runtime.hpp"
#include "tensor/cuda/map.hpp"
#include "tensor/cuda/map_kernels.cuh"

namespace sumexp::gpu {
namespace {

using MapKernel = void (*)(plan::MapArguments);

template <class C, int kBytes>
MapKernel kernel_of(const plan::MapPlan& plan) {
  return plan.strategy == plan::MapStrategy::tiles ? map_tiles<C, kBytes> : map_vectors<C, kPacketBytes / kBytes>;
}

MapKernel kernel_for(const plan::MapPlan& plan, Arithmetic arithmetic) {
  if (plan.strategy == plan::MapStrategy::squares) {
    constexpr std::array kBySize{copy_squares<std::uint8_t>, copy_squares<std::uint16_t>, copy_squares<std::uint32_t>,
                                 copy_squares<std::uint64_t>};
    return kBySize.at(std::countr_zero<unsigned>(plan.element_bytes));
  }
  return visit_arithmetic(arithmetic, [&]<class C>(C) {
    if constexpr (sizeof(C) == 4) {
      return plan.element_bytes == 2 ? kernel_of<C, 2>(plan) : kernel_of<C, 4>(plan);
    } else {
      return kernel_of<C, 8>(plan);
    }
  });
}

}  // namespace

void run_map(const MapProblem& problem, Device device, const Context& context) {
  const DeviceGuard guard(device);
  const plan::DeviceLimits limits = limits_of(device, context);
  note_use({problem.operands[0].data, problem.operands[1].data, problem.operands[2].data}, context.stream);
  if (is_dense_scale(problem)) {
    if (!explains(context, "elementwise on ", device, ": a dense scale")) scale_dense(problem, limits, context.stream);
    return;
  }
  plan::for_each_part(problem, [&](const MapProblem& part) {
    const plan::MapPlan plan = plan::plan_map(part, context.hints);
    if (const std::optional<plan::SlabPlan> slabs = plan::plan_slabs(part, plan, context.hints)) {
      if (!explains(context, "elementwise on ", device, ": ", *slabs)) copy_in_slabs(*slabs, limits, context.stream);
      return;
    }
    if (explains(context, "elementwise on ", device, ": ", plan)) return;
    launch(kernel_for(plan, part.arithmetic), plan.arguments, {plan.blocks, plan.threads, plan.shared_bytes}, limits,
           context.stream);
  });
}

}  // namespace sumexp::gpu
