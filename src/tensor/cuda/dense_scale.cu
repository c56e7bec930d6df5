#include <algorithm>

#include "core/layout.hpp"
#include "ops/binary/math.hpp"
#include "runtime/cuda/dependent_launch.cuh"
#include "runtime/cuda/runtime.hpp"
#include "tensor/cuda/map.hpp"
#include "tensor/cuda/packet.cuh"

namespace sumexp::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kPacketsPerThread = 4;
constexpr int kBlocksPerMultiprocessor = 2;  // one wave, since most calls find a factor of 1 and end at once

template <class T>
struct ScaleArguments {
  const T* x;
  T* out;
  const Accumulator<T>* factor;
  std::int64_t count;
};

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    scale_elements(const ScaleArguments<T> arguments) {
  constexpr int kWidth = kPacketBytes / sizeof(T);
  constexpr std::int64_t kStep = kThreads * kWidth;
  const auto [x, out, stored_factor, count] = arguments;
  await_previous_kernel();
  const Accumulator<T> factor = *stored_factor;
  if (x == out && factor == 1) return;
  const auto scaled = [factor](T value) {
    return convert<T>(ops::arithmetic<BinaryOp::multiply_or_zero>(convert<Accumulator<T>>(value), factor));
  };

  const std::int64_t whole = count / kWidth * kWidth;
  for (std::int64_t first = blockIdx.x * kStep * kPacketsPerThread + threadIdx.x * kWidth; first < whole;
       first += gridDim.x * kStep * kPacketsPerThread) {
    Packet<T, kWidth> packets[kPacketsPerThread];
#pragma unroll
    for (int i = 0; i < kPacketsPerThread; ++i) {
      if (first + i * kStep < whole) packets[i] = Packet<T, kWidth>::load(x + first + i * kStep);
    }
#pragma unroll
    for (int i = 0; i < kPacketsPerThread; ++i) {
      if (first + i * kStep >= whole) break;
      for (T& value : packets[i].values) value = scaled(value);
      packets[i].store(out + first + i * kStep);
    }
  }
  if (const std::int64_t last = whole + threadIdx.x; blockIdx.x == 0 && last < count) out[last] = scaled(x[last]);
}

}  // namespace

bool is_dense_scale(const MapProblem& problem) {
  const auto& [out, x, factor] = problem.operands;
  const auto is_dense = [](const MapOperand& operand) {
    return !operand.is_number && operand.strides[0] == 1 && operand.is_aligned(kPacketBytes / size_of(operand.dtype));
  };
  return problem.op == BinaryOp::multiply_or_zero && problem.shape.size() == 1 && is_dense(out) && is_dense(x) &&
         is_floating(x.dtype) && out.dtype == x.dtype && !factor.is_number && factor.strides[0] == 0 &&
         factor.dtype == (x.dtype == DType::float64 ? DType::float64 : DType::float32);
}

void scale_dense(const MapProblem& problem, const plan::DeviceLimits& limits, CUstream_st* stream) {
  const MapOperand& x = problem.operands[1];
  const std::int64_t count = problem.shape[0];
  const std::int64_t needed =
      ceil_div<std::int64_t>(count * size_of(x.dtype), kThreads * kPacketsPerThread * kPacketBytes);
  const auto blocks =
      static_cast<unsigned>(std::min<std::int64_t>(needed, limits.multiprocessors * kBlocksPerMultiprocessor));
  visit_floating(x.dtype, [&]<class T>(T) {
    const ScaleArguments<T> arguments{static_cast<const T*>(x.data), static_cast<T*>(problem.operands[0].data),
                                      static_cast<const Accumulator<T>*>(problem.operands[2].data), count};
    launch(scale_elements<T>, arguments, {blocks, kThreads}, limits, stream);
  });
}

}  // namespace sumexp::gpu
