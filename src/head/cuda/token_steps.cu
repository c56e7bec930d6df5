#include <cub/block/block_scan.cuh>

#include "core/layout.hpp"
#include "head/token_steps.hpp"
#include "runtime/cuda/capture.hpp"
#include "runtime/cuda/dependent_launch.cuh"
#include "runtime/cuda/memory.hpp"
#include "runtime/cuda/runtime.hpp"

namespace sumexp::gpu {
namespace {

constexpr int kListingThreads = 1024;
constexpr int kThreads = 256;

__global__ void __launch_bounds__(kListingThreads) list_tokens_kernel(const __grid_constant__ TokenListing listing) {
  using Scan = cub::BlockScan<int, kListingThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  constexpr int kEach = 8;
  __shared__ Scan::TempStorage shared;
  await_previous_kernel();
  std::int64_t count = 0;
  for (std::int64_t first = 0; first < listing.tokens; first += std::int64_t{kListingThreads} * kEach) {
    const std::int64_t own = first + std::int64_t{threadIdx.x} * kEach;
    unsigned kept = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      kept |= static_cast<unsigned>(own + i < listing.tokens && listing.keeps(own + i)) << i;
    int before = 0;
    int total = 0;
    Scan(shared).ExclusiveSum(__popc(kept), before, total);
    __syncthreads();
    for (int i = 0; i < kEach && own + i < listing.tokens; ++i) {
      const bool is_kept = (kept >> i & 1U) != 0;
      if (!listing.packs) listing.listed[own + i] = is_kept ? own + i : -1;
      if (listing.packs && is_kept) listing.listed[count + before++] = own + i;
    }
    count += total;
  }
  if (listing.packs && threadIdx.x == 0) listing.listed[listing.tokens] = count;
}

template <class Word>
__global__ void __launch_bounds__(kThreads) copy_rows_kernel(const __grid_constant__ RowCopy copy) {
  await_previous_kernel();
  const std::int64_t words = copy.row_bytes / sizeof(Word);
  const std::int64_t stride = std::int64_t{gridDim.x} * kThreads;
  for (std::int64_t i = std::int64_t{blockIdx.x} * kThreads + threadIdx.x; i < copy.rows * words; i += stride) {
    const std::int64_t row = copy.listed[i / words];
    Word& packed = reinterpret_cast<Word*>(copy.packed)[i];
    Word* const whole = reinterpret_cast<Word*>(copy.whole + row * copy.whole_pitch) + i % words;
    if (copy.packs) packed = row < 0 ? Word{} : *whole;
    if (!copy.packs && row >= 0) *whole = packed;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) temperature_kernel(const __grid_constant__ TemperatureGradient<T> step) {
  await_previous_kernel();
  const std::int64_t token = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (token < step.rows.count) step(token);
}

LaunchShape shape_for(std::int64_t items) {
  return {static_cast<unsigned>(std::min<std::int64_t>(ceil_div<std::int64_t>(items, kThreads), 1 << 30)), kThreads};
}

}  // namespace

std::int64_t list_tokens(const TokenListing& listing, Device device, const Context& context) {
  const DeviceGuard guard(device);
  note_use({listing.marks.data}, context.stream);
  launch(list_tokens_kernel, listing, {1, kListingThreads}, limits_of(device, context), context.stream);
  std::int64_t count = listing.tokens;
  if (!listing.packs) return count;
  const RelaxedCapture relaxed;  // or this wait would end another thread's capture
  constexpr const char* kDoing = "counting the tokens that are not ignored";
  check(cudaMemcpyAsync(&count, listing.listed + listing.tokens, sizeof count, cudaMemcpyDeviceToHost, context.stream),
        kDoing);
  check(cudaStreamSynchronize(context.stream), kDoing);
  return count;
}

void copy_rows(const RowCopy& copy, Device device, const Context& context) {
  const DeviceGuard guard(device);
  note_use({copy.listed, copy.packed, copy.whole}, context.stream);
  const auto bits = reinterpret_cast<std::intptr_t>(copy.packed) | reinterpret_cast<std::intptr_t>(copy.whole) |
                    copy.row_bytes | copy.whole_pitch;
  const auto launch_with = [&]<class Word>(Word) {
    launch(copy_rows_kernel<Word>, copy, shape_for(copy.rows * copy.row_bytes / static_cast<int>(sizeof(Word))),
           limits_of(device, context), context.stream);
  };
  bits % 16 == 0 ? launch_with(uint4{}) : bits % 4 == 0 ? launch_with(0U) : launch_with(std::byte{});
}

template <class T>
void take_temperature_gradient(const TemperatureGradient<T>& step, Device device, const Context& context) {
  const DeviceGuard guard(device);
  note_use({step.states.data, step.upstream.data}, context.stream);
  launch(temperature_kernel<T>, step, shape_for(step.rows.count), limits_of(device, context), context.stream);
}
template void take_temperature_gradient(const TemperatureGradient<float>&, Device, const Context&);
template void take_temperature_gradient(const TemperatureGradient<double>&, Device, const Context&);

}  // namespace sumexp::gpu
