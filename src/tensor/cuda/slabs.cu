#include <array>
#include <bit>

#include "runtime/cuda/async_copy.cuh"
#include "runtime/cuda/dependent_launch.cuh"
#include "runtime/cuda/runtime.hpp"
#include "tensor/cuda/map.hpp"
#include "tensor/cuda/packet.cuh"

namespace sumexp::gpu {
namespace {

// A block's slab, of elements of type T.
template <class T>
class Slab {
 public:
  __device__ __forceinline__ explicit Slab(const plan::SlabPlan& plan) : plan_(plan) {
    std::uint32_t rest = blockIdx.x;
    const int first = static_cast<int>(plan::split(rest, plan.slabs[plan.goes_along_y ? 1 : 0]));
    const int second = static_cast<int>(plan::split(rest, plan.slabs[plan.goes_along_y ? 0 : 1]));
    int corner[3] = {plan.goes_along_y ? second : first, plan.goes_along_y ? first : second, static_cast<int>(rest)};
    for (int d = 0; d < 3; ++d) {
      corner[d] *= plan.slab.of[d];
      sizes_[d] = min(plan.slab.of[d], plan.whole.of[d] - corner[d]);
    }
    for (int i = 0; i < 2; ++i) {
      const plan::SlabSide& side = plan.sides[i];
      starts_[i] = side.data + std::int64_t{side.indexer(corner[2]) + corner[i]} * kBytes + corner[1 - i] * side.stride;
    }
  }

  __device__ __forceinline__ void read() const {
    for_each_packet<1>([&](int shared, std::byte* global, int /*begin*/, int end) {
      load_packet(shared, global, end, plan_.input_end);
    });
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }

  // At the array's edges this also moves elements that were never read, and will not be written.
  template <int kLong>
  __device__ __forceinline__ void transpose() const {
    const int strips = plan_.strips.divisor();
    const int length = plan_.slab.of[kLong];
    const int items = strips * plan_.short_size.divisor() * sizes_[2];
    const int pitch = plan_.sides[1 - kLong].pitch;
    SUMEXP_NO_UNROLL
    for (int item = static_cast<int>(threadIdx.x); item < items; item += static_cast<int>(blockDim.x)) {
      const auto [run, first] = plan_.strips.divide(item);
      const auto [other, across] = plan_.short_size.divide(run);
      int offsets[2];
      int steps[2];
      offsets[kLong] = origin(kLong) + run * plan_.sides[kLong].pitch + first * kBytes;
      offsets[1 - kLong] = origin(1 - kLong) + (other * length + first) * pitch + across * kBytes;
      steps[kLong] = strips * kBytes;
      steps[1 - kLong] = strips * pitch;
      T values[plan::kSlabStrip]{};
#pragma unroll
      for (int i = 0; i < plan::kSlabStrip; ++i) {
        if (i * strips < length - first) values[i] = *shared_at<T>(offsets[1] + i * steps[1]);
      }
#pragma unroll
      for (int i = 0; i < plan::kSlabStrip; ++i) {
        if (i * strips < length - first) *shared_at<T>(offsets[0] + i * steps[0]) = values[i];
      }
    }
  }

  __device__ __forceinline__ void write() const {
    for_each_packet<0>([&](int shared, std::byte* global, int begin, int end) {
      const auto packet = Packet<T, kPacketBytes / kBytes>::load(shared_at<T>(shared));
      if (end - begin == kPacketBytes) return packet.store(as_global<T>(global));
#pragma unroll
      for (int i = 0; i < kPacketBytes / kBytes; ++i) {
        if (i * kBytes >= begin && i * kBytes < end) as_global<T>(global)[i] = packet.values[i];
      }
    });
  }

 private:
  static constexpr int kBytes = sizeof(T);

  __device__ static int misalignment(const std::byte* global) {
    return static_cast<int>(reinterpret_cast<std::uintptr_t>(global) % kPacketBytes);
  }
  // Where a side has the slab's first element in shared memory.
  [[nodiscard]] __device__ int origin(int side) const {
    return plan_.sides[side].shared_offset + misalignment(starts_[side]);
  }

  // Calls `body(shared, global, begin, end)` for aligned packets, with the range of their bytes that is the slab's.
  template <int kSide, class Body>
  __device__ __forceinline__ void for_each_packet(Body&& body) const {
    const plan::SlabSide& side = plan_.sides[kSide];
    const int runs = sizes_[1 - kSide] * sizes_[2];
    const int run_bytes = sizes_[kSide] * kBytes * (side.is_one_run ? runs : 1);
    const int items = side.packets.divisor() * (side.is_one_run ? 1 : runs);
    SUMEXP_NO_UNROLL
    for (int item = static_cast<int>(threadIdx.x); item < items; item += static_cast<int>(blockDim.x)) {
      const auto [run, packet] = side.packets.divide(item);
      std::byte* const start = starts_[kSide] + static_cast<unsigned>(run) * side.stride;
      const int at = packet * kPacketBytes - misalignment(start);
      if (at < run_bytes)
        body(origin(kSide) + run * side.pitch + at, start + at, max(-at, 0), min(run_bytes - at, kPacketBytes));
    }
  }

  const plan::SlabPlan& plan_;
  int sizes_[3];
  std::byte* starts_[2];
};

template <class T>
__global__ void __launch_bounds__(256) copy_slabs(const __grid_constant__ plan::SlabPlan plan) {
  const Slab<T> slab(plan);
  await_previous_kernel();
  slab.read();
  __syncthreads();
  plan.long_side == 0 ? slab.template transpose<0>() : slab.template transpose<1>();
  __syncthreads();
  slab.write();
}

}  // namespace

void copy_in_slabs(const plan::SlabPlan& plan, const plan::DeviceLimits& limits, CUstream_st* stream) {
  constexpr std::array kBySize{copy_slabs<std::uint8_t>, copy_slabs<std::uint16_t>, copy_slabs<std::uint32_t>,
                               copy_slabs<std::uint64_t>};
  launch(kBySize.at(std::countr_zero<unsigned>(plan.element_bytes)), plan,
         {plan.blocks, plan.threads, plan.shared_bytes}, limits, stream);
}

}  // namespace sumexp::gpu
