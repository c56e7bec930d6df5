#pragma once

#include "ops/binary/math.hpp"
#include "runtime/cuda/dependent_launch.cuh"
#include "runtime/cuda/shared_memory.cuh"
#include "tensor/cuda/packet.cuh"
#include "tensor/plan/map_plan.hpp"

// One kernel serves all dtypes and operations of an Arithmetic type C, choosing among them by uniform branches.
namespace sumexp::gpu {

// Calls `visitor(data)` with the buffer's own pointer type, which is at most `kBytes` wide.
template <class C, int kBytes, bool kIsInput, class Visitor>
__device__ __forceinline__ void visit_buffer(const Buffer& buffer, Visitor&& visitor) {
  visit(buffer.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) <= kBytes && (!kIsInput || ops::kReadsAs<C, T>)) visitor(static_cast<T*>(buffer.data));
  });
}

template <int kBytes, class C, int N>
__device__ __forceinline__ void load_elements(const Buffer& buffer, const std::int32_t (&offsets)[N], C (&values)[N]) {
  visit_buffer<C, kBytes, true>(buffer, [&](const auto* data) {
    for (int i = 0; i < N; ++i) values[i] = convert<C>(data[offsets[i]]);
  });
}

// Stores the elements whose bit is set in `inside`.
template <int kBytes, class C, int N>
__device__ __forceinline__ void store_elements(const Buffer& buffer, const std::int32_t (&offsets)[N], unsigned inside,
                                               const C (&values)[N]) {
  visit_buffer<C, kBytes, false>(buffer, [&]<class T>(T* data) {
    for (int i = 0; i < N; ++i) {
      if ((inside >> i & 1U) != 0) data[offsets[i]] = ops::narrow<T>(values[i]);
    }
  });
}

template <class C, int N>
__device__ __forceinline__ void load_number(const plan::KernelOperand& operand, C (&values)[N]) {
  for (C& value : values) value = *reinterpret_cast<const C*>(operand.number);
}

// Reads the inputs with `load(operand, values)`, and leaves the results in `a`.
template <class C, int N, class Load>
__device__ __forceinline__ void compute(const plan::MapArguments& arguments, C (&a)[N], Load&& load) {
  load(arguments.operands[1], a);
  if (!arguments.is_binary) return;
  C b[N];
  load(arguments.operands[2], b);
  ops::visit_binary<C>(arguments.op, [&]<BinaryOp kOp>() {
#pragma unroll
    for (int i = 0; i < N; ++i) a[i] = static_cast<C>(ops::apply<kOp>(a[i], b[i]));
  });
}

template <class C, int kWidth>
__global__ void __launch_bounds__(256, 4) map_vectors(const __grid_constant__ plan::MapArguments arguments) {
  await_previous_kernel();
  using plan::Access;
  constexpr int kVectors = plan::kVectorsPerThread;
  constexpr int kCount = kVectors * kWidth;
  constexpr int kBytes = kPacketBytes / kWidth;
  std::uint32_t firsts[kVectors];
  for (int v = 0; v < kVectors; ++v) firsts[v] = arguments.position(blockIdx.x, threadIdx.x, blockDim.x, v, kWidth);
  const bool is_whole = (blockIdx.x + 1) * blockDim.x * kCount <= arguments.count;

  // Positions past the end read the last element. Returns a bit for each of the others.
  const auto locate_elements = [&](const plan::KernelOperand& operand, std::int32_t (&offsets)[kCount]) {
    std::uint32_t positions[kCount];
    unsigned inside = 0;
    for (int i = 0; i < kCount; ++i) {
      const std::uint32_t position = firsts[i / kWidth] + i % kWidth * arguments.element_step;
      inside |= (position < arguments.count ? 1U : 0U) << i;
      positions[i] = min(position, arguments.count - 1);
    }
    operand.indexer.locate(positions, offsets);
    return inside;
  };

  C results[kCount];
  compute(arguments, results, [&](const plan::KernelOperand& operand, C(&values)[kCount]) {
    if (operand.access == Access::number) return load_number(operand, values);
    if (operand.access == Access::element || !is_whole) {
      std::int32_t offsets[kCount];
      locate_elements(operand, offsets);
      return load_elements<kBytes>(operand.buffer, offsets, values);
    }
    std::int32_t offsets[kVectors];
    operand.indexer.locate(firsts, offsets);
    if (operand.access == Access::repeat) {
      C repeated[kVectors];
      load_elements<kBytes>(operand.buffer, offsets, repeated);
      for (int i = 0; i < kCount; ++i) values[i] = repeated[i / kWidth];
      return;
    }
    visit_buffer<C, kBytes, true>(operand.buffer, [&]<class T>(const T* data) {
      Packet<T, kWidth> packets[kVectors];
      for (int v = 0; v < kVectors; ++v) packets[v] = Packet<T, kWidth>::load(data + offsets[v]);
      for (int i = 0; i < kCount; ++i) values[i] = convert<C>(packets[i / kWidth].values[i % kWidth]);
    });
  });

  const plan::KernelOperand& out = arguments.operands[0];
  if (out.access == Access::element || !is_whole) {
    std::int32_t offsets[kCount];
    const unsigned inside = locate_elements(out, offsets);
    return store_elements<kBytes>(out.buffer, offsets, inside, results);
  }
  std::int32_t offsets[kVectors];
  out.indexer.locate(firsts, offsets);
  visit_buffer<C, kBytes, false>(out.buffer, [&]<class T>(T* data) {
    for (int v = 0; v < kVectors; ++v) {
      Packet<T, kWidth> packet;
      for (int i = 0; i < kWidth; ++i) packet.values[i] = ops::narrow<T>(results[v * kWidth + i]);
      packet.store(data + offsets[v]);
    }
  });
}

// No operand is wider than kBytes.
template <class C, int kBytes>
__global__ void __launch_bounds__(256) map_tiles(const __grid_constant__ plan::MapArguments arguments) {
  constexpr int kCount = plan::tile_elements_per_thread(kBytes);
  std::uint32_t outer = blockIdx.x;
  const plan::Point corner = arguments.corner(outer);
  const plan::Point room = {arguments.extent.x - corner.x, arguments.extent.y - corner.y};
  const bool is_whole = room.x >> arguments.tile_bits.x != 0 && room.y >> arguments.tile_bits.y != 0;

  // Sizes are powers of two, so a thread's ith place is its first plus a step that all threads share.
  const auto step = [&](int i, bool across) { return arguments.in_tile(i * blockDim.x, across); };
  const auto staged = [&](int i, bool across) -> C& {
    const auto index = [&](plan::Point at) { return (at.y << arguments.tile_bits.x) + at.y + at.x; };
    return shared_at<C>(0)[index(arguments.in_tile(threadIdx.x, across)) + index(step(i, across))];
  };
  // Places outside the array read its first element. Returns a bit for each of the others.
  const auto locate = [&](const plan::KernelOperand& operand, bool across, std::int32_t (&offsets)[kCount]) {
    const auto offset = [&](plan::Point at) { return at.x * operand.x_stride + at.y * operand.y_stride; };
    const plan::Point first = arguments.in_tile(threadIdx.x, across);
    const std::uint32_t base = operand.indexer(outer) + offset(corner) + offset(first);
    for (int i = 0; i < kCount; ++i) offsets[i] = base + offset(step(i, across));
    if (is_whole) return ~0U;
    unsigned inside = 0;
    for (int i = 0; i < kCount; ++i) {
      const bool is_inside = first.x + step(i, across).x < room.x && first.y + step(i, across).y < room.y;
      inside |= (is_inside ? 1U : 0U) << i;
      if (!is_inside) offsets[i] = 0;
    }
    return inside;
  };

  await_previous_kernel();
  C results[kCount];
  std::int32_t offsets[kCount];
  compute(arguments, results, [&](const plan::KernelOperand& operand, C(&values)[kCount]) {
    if (operand.access == plan::Access::number) return load_number(operand, values);
    if (operand.access != plan::Access::across) {
      locate(operand, false, offsets);
      return load_elements<kBytes>(operand.buffer, offsets, values);
    }
    locate(operand, true, offsets);
    load_elements<kBytes>(operand.buffer, offsets, values);
    if (&operand == &arguments.operands[2]) __syncthreads();  // the first input may have used the tile
    for (int i = 0; i < kCount; ++i) staged(i, true) = values[i];
    __syncthreads();
    for (int i = 0; i < kCount; ++i) values[i] = staged(i, false);
  });
  const unsigned inside = locate(arguments.operands[0], false, offsets);
  store_elements<kBytes>(arguments.operands[0].buffer, offsets, inside, results);
}

template <class T>
__global__ void __launch_bounds__(256) copy_squares(const __grid_constant__ plan::MapArguments arguments) {
  constexpr int kWidth = plan::square_side(sizeof(T));
  using Vector = Packet<T, kWidth>;
  std::uint32_t outer = blockIdx.x;
  const plan::Point corner = arguments.corner(outer);
  const plan::Point within = arguments.square_of(threadIdx.x);
  const plan::Point at = {corner.x + within.x, corner.y + within.y};
  const auto start = [&](const plan::KernelOperand& operand) {
    const std::uint32_t offset = operand.indexer(outer) + (at.x * operand.x_stride + at.y * operand.y_stride) * kWidth;
    return static_cast<T*>(operand.buffer.data) + static_cast<std::int32_t>(offset);
  };
  T* const to = start(arguments.operands[0]);
  const T* const from = start(arguments.operands[1]);

  await_previous_kernel();
  if (at.x >= arguments.extent.x || at.y >= arguments.extent.y) return;
  Vector columns[kWidth];
  for (int x = 0; x < kWidth; ++x) columns[x] = Vector::load(from + x * arguments.operands[1].x_stride);
  for (int y = 0; y < kWidth; ++y) {
    Vector row;
    for (int x = 0; x < kWidth; ++x) row.values[x] = columns[x].values[y];
    row.store(to + y * arguments.operands[0].y_stride);
  }
}

}  // namespace sumexp::gpu
