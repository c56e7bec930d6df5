#include <algorithm>

#include "core/layout.hpp"
#include "runtime/cuda/dependent_launch.cuh"
#include "runtime/cuda/memory.hpp"
#include "runtime/cuda/runtime.hpp"
#include "select/target_steps.hpp"

namespace sumexp::gpu {
namespace {

constexpr int kThreads = 64;

struct Arguments {
  TargetSteps steps;
  std::int64_t items;
};

__global__ void __launch_bounds__(kThreads) target_step_kernel(const __grid_constant__ Arguments arguments) {
  await_previous_kernel();
  const std::int64_t stride = std::int64_t{gridDim.x} * blockDim.x;
  for (std::int64_t item = blockIdx.x * blockDim.x + threadIdx.x; item < arguments.items; item += stride) {
    arguments.steps(item);
  }
}

}  // namespace

void run_target_step(const TargetSteps& steps, std::int64_t items, Device device, const Context& context) {
  const DeviceGuard guard(device);
  for (const RowOperand& array : steps.arrays) note_use({array.data}, context.stream);
  const plan::DeviceLimits limits = limits_of(device, context);
  // Threads that loop over a row's targets hold each other up in a warp, so they get as many warps as the GPU holds.
  const bool loops = steps.targets >= 8 && steps.items_a_row() == 1;
  const std::int64_t spread = ceil_div<std::int64_t>(items, 32 * limits.multiprocessors);
  const auto threads = static_cast<int>(std::min<std::int64_t>(loops ? spread : kThreads, kThreads));
  const auto blocks = static_cast<unsigned>(std::min<std::int64_t>(ceil_div<std::int64_t>(items, threads), 1 << 16));
  launch(target_step_kernel, {steps, items}, {blocks, threads}, limits, context.stream);
}

}  // namespace sumexp::gpu
