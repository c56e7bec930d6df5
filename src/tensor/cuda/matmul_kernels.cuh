#pragma once

#include "core/convert.hpp"
#include "runtime/cuda/dependent_launch.cuh"
#include "runtime/cuda/shared_memory.cuh"
#include "tensor/cuda/packet.cuh"
#include "tensor/plan/matmul_plan.hpp"

// Products too small or too skinny for the library's tiles. See plan::MatmulStrategy.
namespace sumexp::gpu {

template <class T>
__device__ __forceinline__ T* matrix_at(const plan::KernelMatrix& matrix, std::uint32_t batch) {
  return static_cast<T*>(matrix.data) + matrix.batch(batch);
}

__device__ const uint4 kZeros = {};

// Gives zeros if the condition is false. A branch would make each of a thread's loads wait for the one before.
template <int kWidth, class T>
__device__ __forceinline__ Packet<T, kWidth> load_if(bool condition, const T* from) {
  return Packet<T, kWidth>::load(condition ? from : reinterpret_cast<const T*>(&kZeros));
}

// The sum over each aligned group of 2^bits lanes.
template <class Sum>
__device__ __forceinline__ Sum sum_over_lanes(Sum value, std::uint32_t bits) {
  for (int distance = 1; distance < 1 << bits; distance *= 2) value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

// Where kRows rows of a start. Those past the end repeat the last.
template <class T, int kRows>
__device__ __forceinline__ void find_rows(const plan::MatmulArguments& arguments, std::uint32_t batch, int first,
                                          const T* (&rows)[kRows]) {
  const T* const a = matrix_at<T>(arguments.a, batch);
  for (int r = 0; r < kRows; ++r) rows[r] = a + min(first + r, arguments.m - 1) * arguments.a.row_stride;
}

template <class T, int kRows, int kWidth>
__global__ void __launch_bounds__(128, 4) multiply_by_dots(const __grid_constant__ plan::MatmulArguments arguments) {
  using Sum = Accumulator<T>;
  const int lanes = 1 << arguments.lane_bits;
  const int lane = threadIdx.x & (lanes - 1);
  const std::uint32_t group = blockIdx.x * (blockDim.x >> arguments.lane_bits) + (threadIdx.x >> arguments.lane_bits);
  std::uint32_t batch = min(group, arguments.groups - 1);
  const int column = split(batch, arguments.across);
  const int row = split(batch, arguments.down) * kRows;
  const T* rows[kRows];
  find_rows(arguments, batch, row, rows);
  const T* const b = matrix_at<T>(arguments.b, batch) + column * arguments.b.column_stride;
  T* const out = matrix_at<T>(arguments.out, batch) + column * arguments.out.column_stride;
  const std::int64_t a_step = kWidth > 1 ? 1 : arguments.a.column_stride;
  const std::int64_t b_step = kWidth > 1 ? 1 : arguments.b.row_stride;

  await_previous_kernel();
  Sum sums[kRows] = {};
  for (int first = lane * kWidth; first < arguments.k; first += plan::kRowsInFlight * lanes * kWidth) {
    Packet<T, kWidth> right[plan::kRowsInFlight];
    Packet<T, kWidth> left[plan::kRowsInFlight][kRows];
    for (int u = 0; u < plan::kRowsInFlight; ++u) {
      const int k = first + u * lanes * kWidth;
      right[u] = load_if<kWidth>(k < arguments.k, b + k * b_step);
      for (int r = 0; r < kRows; ++r) left[u][r] = load_if<kWidth>(k < arguments.k, rows[r] + k * a_step);
    }
#pragma unroll
    for (int i = 0; i < plan::kRowsInFlight * kWidth; ++i) {
      const auto value = convert<Sum>(right[i / kWidth].values[i % kWidth]);
      for (int r = 0; r < kRows; ++r) sums[r] += convert<Sum>(left[i / kWidth][r].values[i % kWidth]) * value;
    }
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const Sum sum = sum_over_lanes(sums[r], arguments.lane_bits);
    if (lane == 0 && group < arguments.groups && row + r < arguments.m) {
      out[(row + r) * arguments.out.row_stride] = convert<T>(sum);
    }
  }
}

template <class T, int kRows>
__global__ void __launch_bounds__(512, 1) multiply_by_rows(const __grid_constant__ plan::MatmulArguments arguments) {
  using Sum = Accumulator<T>;
  constexpr int kWidth = plan::rows_width(kRows, sizeof(T));
  const int lane = threadIdx.x & ((1 << arguments.lane_bits) - 1);
  const int slice = threadIdx.x >> arguments.lane_bits;
  const int slices = blockDim.x >> arguments.lane_bits;
  const int columns = kWidth << arguments.lane_bits;
  std::uint32_t batch = blockIdx.x;
  const int first_column = split(batch, arguments.across) * columns;
  const T* rows[kRows];
  find_rows(arguments, batch, 0, rows);
  const T* const b = matrix_at<T>(arguments.b, batch) + min(first_column + lane * kWidth, arguments.n - kWidth);
  T* const out = matrix_at<T>(arguments.out, batch);

  await_previous_kernel();
  Sum sums[kRows][kWidth] = {};
  for (int first = slice; first < arguments.k; first += plan::kRowsInFlight * slices) {
    Packet<T, kWidth> right[plan::kRowsInFlight];
    T left[plan::kRowsInFlight][kRows];
    for (int u = 0; u < plan::kRowsInFlight; ++u) {
      const int k = first + u * slices;
      right[u] = load_if<kWidth>(k < arguments.k, b + k * arguments.b.row_stride);
      for (int r = 0; r < kRows; ++r) {
        left[u][r] = load_if<1>(k < arguments.k, rows[r] + k * arguments.a.column_stride).values[0];
      }
    }
#pragma unroll
    for (int i = 0; i < plan::kRowsInFlight * kRows; ++i) {
      const auto factor = convert<Sum>(left[i / kRows][i % kRows]);
      for (int v = 0; v < kWidth; ++v) sums[i % kRows][v] += factor * convert<Sum>(right[i / kRows].values[v]);
    }
  }

  Sum* const partial = shared_at<Sum>(0);
  const int pitch = kRows * columns + plan::kSumPadding;
  constexpr int kPacket = kPacketBytes / sizeof(Sum);
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kWidth; v += kPacket) {
      Packet<Sum, kPacket> packet;
      for (int i = 0; i < kPacket; ++i) packet.values[i] = sums[r][v + i];
      packet.store(partial + slice * pitch + r * columns + lane * kWidth + v);
    }
  }
  __syncthreads();

  const int sharers = 1 << arguments.sharer_bits;
  const int sharer = threadIdx.x & (sharers - 1);
  const int results = arguments.m * columns;
  for (int first = 0; first < results; first += blockDim.x >> arguments.sharer_bits) {
    const int result = first + (threadIdx.x >> arguments.sharer_bits);
    Sum sum = 0;
#pragma unroll 8
    for (int s = result < results ? sharer : slices; s < slices; s += sharers) sum += partial[s * pitch + result];
    sum = sum_over_lanes(sum, arguments.sharer_bits);
    const int row = result / kWidth >> arguments.lane_bits;
    const int column = first_column + (result & (columns - 1));
    if (sharer == 0 && result < results && column < arguments.n) {
      out[row * arguments.out.row_stride + column * arguments.out.column_stride] = convert<T>(sum);
    }
  }
}

}  // namespace sumexp::gpu
