#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstdint>

#include "rows/plan/copy_index.hpp"
#include "runtime/cuda/async_copy.cuh"

// Moves boxes between global and shared memory. All of a block's threads call these together.
namespace sumexp::gpu {

// Elements of 1 and 2 bytes have no asynchronous copy, so several are loaded at once.
__device__ __forceinline__ void load_elements(const plan::Staging& staging, const plan::Box& box) {
  constexpr int kInFlight = 4;
  const int threads = static_cast<int>(blockDim.x);
  const int bytes = staging.element_bytes;
  SUMEXP_NO_UNROLL
  for (int index = static_cast<int>(threadIdx.x); index < staging.loose_elements; index += kInFlight * threads) {
    int shared[kInFlight];
    std::uint16_t words[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const plan::Element element = plan::loose_element<true>(staging, box, index + i * threads);
      shared[i] = element.shared;
      if (element.global == nullptr) continue;
      if (bytes == 1) words[i] = *as_global<std::uint8_t>(element.global);
      if (bytes == 2) words[i] = *as_global<std::uint16_t>(element.global);
      if (bytes == 4) __pipeline_memcpy_async(shared_at<void>(element.shared), element.global, 4);
      if (bytes == 8) __pipeline_memcpy_async(shared_at<void>(element.shared), element.global, 8);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (shared[i] != 0 && bytes == 1) *shared_at<std::uint8_t>(shared[i]) = static_cast<std::uint8_t>(words[i]);
      if (shared[i] != 0 && bytes == 2) *shared_at<std::uint16_t>(shared[i]) = words[i];
    }
  }
}

__device__ __forceinline__ void prefetch_box(const plan::Staging& staging, const plan::Box& box) {
  if (staging.method == plan::CopyMethod::elements) return;
  plan::for_each_bulk<true>(staging, box, nullptr, threadIdx.x, blockDim.x,
                            [&](std::byte* global, int /*shared*/, int bytes) {
                              if (staging.method == plan::CopyMethod::bulk) {
                                if (bytes >= plan::kPacketBytes) prefetch_in_bulk(global, bytes & -plan::kPacketBytes);
                                return;
                              }
                              SUMEXP_NO_UNROLL
                              for (int byte = 0; byte < bytes; byte += 64) prefetch_line(global + byte);
                            });
}

// Starts the reads of a box, which `arrivals` awaits. Its operand has nothing from `end` on.
__device__ __forceinline__ void load_box(const plan::Staging& staging, const plan::Box& box, const plan::Range* ranges,
                                         const std::byte* end, ArrivalBarrier& arrivals, bool is_last_use) {
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  if (kHasCopyEngine && staging.method == plan::CopyMethod::bulk) {
    plan::for_each_bulk<true>(staging, box, ranges, thread, threads, [&](std::byte* global, int shared, int bytes) {
      const int whole = bytes & -plan::kPacketBytes;
      if (whole > 0) arrivals.load_in_bulk(shared, global, whole, is_last_use);
      if (whole < bytes) load_packet(shared + whole, global + whole, bytes - whole, end);
    });
  } else if (staging.method == plan::CopyMethod::packets) {
    plan::for_each_packet<true>(staging, box, ranges, thread, [&](std::byte* global, int shared, int bytes) {
      load_packet(shared, global, bytes, end);
    });
  } else {
    load_elements(staging, box);
  }
}

// Writes a box back, once every thread has finished its part of it.
__device__ __forceinline__ void store_box(const plan::Staging& staging, const plan::Box& box, bool is_last_use) {
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  const bool in_bulk = kHasCopyEngine && staging.method == plan::CopyMethod::bulk;
  if (in_bulk) show_writes_to_copy_engine();
  __syncthreads();
  bool is_sending = false;
  if (in_bulk) {
    plan::for_each_bulk<false>(staging, box, nullptr, thread, threads, [&](std::byte* global, int shared, int bytes) {
      store_in_bulk(global, shared, bytes, is_last_use);
      is_sending = true;
    });
  } else if (staging.method == plan::CopyMethod::packets) {
    plan::for_each_packet<false>(staging, box, nullptr, thread, [](std::byte* global, int shared, int /*bytes*/) {
      *as_global<uint4>(global) = *shared_at<uint4>(shared);
    });
  }
  // The last threads take these, since the first is busy with a bulk copy.
  SUMEXP_NO_UNROLL
  for (int index = threads - 1 - thread; index < staging.loose_elements; index += threads) {
    const plan::Element element = plan::loose_element<false>(staging, box, index);
    if (element.global == nullptr) continue;
    visit_word(staging.element_bytes,
               [&]<class Word>(Word) { *as_global<Word>(element.global) = *shared_at<Word>(element.shared); });
  }
  if (is_sending) await_bulk_stores();
}

}  // namespace sumexp::gpu
