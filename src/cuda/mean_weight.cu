#include <algorithm>
#include <cub/block/block_reduce.cuh>

#include "core/layout.hpp"
#include "cuda/device/dependent_launch.cuh"
#include "cuda/memory.hpp"
#include "cuda/rows.hpp"
#include "cuda/runtime.hpp"
#include "ops/row_inputs.hpp"

namespace sumexp::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kPack = 8;

struct MeanWeightArguments {
  RowSettings settings;
  RowOperand targets;
  Dims shape;
  std::int64_t count;
  double* totals;  // one a block
};

__device__ std::int64_t offset_of(std::int64_t index, const MeanWeightArguments& arguments) {
  std::int64_t offset = 0;
  int d = 0;
  SUMEXP_NO_UNROLL
  for (; d + 1 < arguments.shape.size(); index /= arguments.shape[d++]) {
    offset += index % arguments.shape[d] * arguments.targets.strides[d];
  }
  return offset + index * arguments.targets.strides[d];
}

// Every offset is worked out before the first read, so that the reads are in flight together.
template <class Stored>
__device__ void load_targets(const Stored* data, const std::int64_t (&offsets)[kPack], std::int64_t (&targets)[kPack]) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) targets[i] = static_cast<std::int64_t>(data[offsets[i]]);
}

__global__ void __launch_bounds__(kThreads) mean_weight_kernel(const __grid_constant__ MeanWeightArguments arguments) {
  await_previous_kernel();
  const std::int64_t step = std::int64_t{gridDim.x} * kThreads;
  double total = 0;
  for (std::int64_t first = blockIdx.x * kThreads + threadIdx.x; first < arguments.count; first += kPack * step) {
    std::int64_t offsets[kPack];
    std::int64_t targets[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      offsets[i] = first + i * step < arguments.count ? offset_of(first + i * step, arguments) : 0;
    visit(arguments.targets.dtype, [&]<class Stored>(Stored) {
      if constexpr (std::is_integral_v<Stored>)
        load_targets(static_cast<const Stored*>(arguments.targets.data), offsets, targets);
    });
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      total += first + i * step < arguments.count ? ops::mean_weight_of(targets[i], arguments.settings) : 0;
  }
  total = cub::BlockReduce<double, kThreads>().Sum(total);
  if (threadIdx.x == 0) arguments.totals[blockIdx.x] = total;
}

}  // namespace

void total_mean_weight(const RowProblem& problem, double* total, Device device, const Context& context) {
  if (context.explanation != nullptr) return;
  const DeviceGuard guard(device);
  const plan::DeviceLimits limits = limits_of(device, context);
  MeanWeightArguments arguments{problem.settings, problem[kTarget], problem.rows, problem.rows.product(), total};
  // One block is done with this many targets sooner than a second launch would be.
  if (arguments.count <= 4 * kPack * kThreads)
    return launch(mean_weight_kernel, arguments, {1, kThreads}, limits, context.stream);

  const std::int64_t blocks =
      std::min<std::int64_t>(ceil_div<std::int64_t>(arguments.count, kPack * kThreads), 4 * limits.multiprocessors);
  const Tensor totals = scratch(blocks, DType::float64, device, context);
  arguments.totals = static_cast<double*>(totals.data());
  launch(mean_weight_kernel, arguments, {static_cast<unsigned>(blocks), kThreads}, limits, context.stream);
  RowProblem sum;
  sum.op = RowOp::sum;
  sum.accumulator = DType::float64;
  sum.width = sum.settings.length = blocks;
  sum.operands[kFirst] = {{totals.data(), DType::float64}, 1, {}};
  sum.operands[kResult] = {{total, DType::float64}, 0, {}};
  run_rows(sum, device, context);
}

}  // namespace sumexp::gpu
