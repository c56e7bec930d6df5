#include <algorithm>

#include "core/layout.hpp"
#include "runtime/cuda/dependent_launch.cuh"
#include "runtime/cuda/memory.hpp"
#include "runtime/cuda/runtime.hpp"
#include "select/target_steps.hpp"

namespace sumexp::gpu {
namespace {

constexpr int kThreads = 64;  // few, so that a step with one item a row still spreads over the GPU

struct Arguments {
  TargetSteps steps;
  std::int64_t items;
};

__global__ void __launch_bounds__(kThreads) target_step_kernel(const __grid_constant__ Arguments arguments) {
  await_previous_kernel();
  const std::int64_t stride = std::int64_t{gridDim.x} * kThreads;
  for (std::int64_t item = blockIdx.x * kThreads + threadIdx.x; item < arguments.items; item += stride) {
    arguments.steps(item);
  }
}

}  // namespace

void run_target_step(const TargetSteps& steps, std::int64_t items, Device device, const Context& context) {
  const DeviceGuard guard(device);
  for (const RowOperand& array : steps.arrays) note_use({array.data}, context.stream);
  const auto blocks = static_cast<unsigned>(std::min<std::int64_t>(ceil_div<std::int64_t>(items, kThreads), 1 << 16));
  launch(target_step_kernel, {steps, items}, {blocks, kThreads}, limits_of(device, context), context.stream);
}

}  // namespace sumexp::gpu
