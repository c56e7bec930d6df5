#include <algorithm>
#include <cub/block/block_reduce.cuh>

#include "core/layout.hpp"
#include "rows/cuda/rows.hpp"
#include "runtime/cuda/dependent_launch.cuh"
#include "runtime/cuda/memory.hpp"
#include "runtime/cuda/runtime.hpp"
#include "scores/row_inputs.hpp"

// These kernels hold up every mean loss, and run too briefly to warm the instruction cache. So each is kept short.
namespace sumexp::gpu {
namespace {

constexpr int kThreads = 1024;

// Targets as most calls have them: int64, one stride apart, and of equal weight.
struct PlainTargets {
  static constexpr int kInFlight = 8;
  const std::int64_t* data;
  std::int64_t stride;
  std::int64_t ignore_index;

  __device__ int operator[](std::int64_t index) const { return data[index * stride] != ignore_index ? 1 : 0; }
};

struct AnyTargets {
  static constexpr int kInFlight = 1;
  RowSettings settings;
  RowOperand targets;
  Dims shape;

  __device__ double operator[](std::int64_t index) const {
    std::int64_t offset = 0;
    int d = 0;
    SUMEXP_NO_UNROLL
    for (; d + 1 < shape.size(); index /= shape[d++]) offset += index % shape[d] * targets.strides[d];
    offset += index * targets.strides[d];
    return ops::mean_weight_of(load_as<std::int64_t>(targets.data, targets.dtype, offset), settings);
  }
};

struct Totals {
  static constexpr int kInFlight = 1;
  const double* data;

  __device__ double operator[](std::int64_t index) const { return data[index]; }
};

template <class Terms>
struct SumArguments {
  Terms terms;
  std::int64_t count;
  double* totals;  // one a block
};

template <class Terms>
__global__ void __launch_bounds__(kThreads) sum_kernel(const __grid_constant__ SumArguments<Terms> arguments) {
  const std::int64_t step = std::int64_t{gridDim.x} * kThreads;
  const std::int64_t last = arguments.count - 1;
  double total = 0;
  await_previous_kernel();
  SUMEXP_NO_UNROLL
  for (std::int64_t first = blockIdx.x * kThreads + threadIdx.x; first <= last; first += Terms::kInFlight * step) {
    decltype(arguments.terms[0]) sum = 0;
    // Reads with no branch between them are in flight together.
#pragma unroll
    for (int i = 0; i < Terms::kInFlight; ++i) {
      const std::int64_t index = first + i * step;
      const auto term = arguments.terms[index <= last ? index : first];
      sum += index <= last ? term : 0;
    }
    total += sum;
  }
  total = cub::BlockReduce<double, kThreads>().Sum(total);
  if (threadIdx.x == 0) arguments.totals[blockIdx.x] = total;
}

template <class Terms>
void sum(const Terms& terms, std::int64_t count, double* total, Device device, const Context& context) {
  const plan::DeviceLimits limits = limits_of(device, context);
  // One block is done with this many sooner than a second launch would be.
  if (count <= 2 * Terms::kInFlight * kThreads) {
    return launch(sum_kernel<Terms>, {terms, count, total}, {1, kThreads}, limits, context.stream);
  }
  const auto blocks = static_cast<unsigned>(std::min<std::int64_t>(
      {ceil_div<std::int64_t>(count, kThreads), std::int64_t{2} * limits.multiprocessors, kThreads}));
  const Tensor memory = scratch(blocks, DType::float64, device, context);
  auto* const totals = static_cast<double*>(memory.data());
  launch(sum_kernel<Terms>, {terms, count, totals}, {blocks, kThreads}, limits, context.stream);
  launch(sum_kernel<Totals>, {{totals}, blocks, total}, {1, kThreads}, limits, context.stream);
}

}  // namespace

void total_mean_weight(const RowProblem& problem, double* total, Device device, const Context& context) {
  if (context.explanation != nullptr) return;
  const DeviceGuard guard(device);
  const RowOperand& targets = problem[kTarget];
  const std::int64_t count = problem.rows.product();
  if (targets.dtype != DType::int64 || problem.rows.size() > 1 || problem.settings.class_weight) {
    return sum(AnyTargets{problem.settings, targets, problem.rows}, count, total, device, context);
  }
  const PlainTargets plain{static_cast<const std::int64_t*>(targets.data), targets.strides[0],
                           problem.settings.ignore_index};
  sum(plain, count, total, device, context);
}

}  // namespace sumexp::gpu
