#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstdint>

#if __CUDA_ARCH__ >= 900
#include <cuda/ptx>
#endif

#include "cuda/device/shared_memory.cuh"
#include "plan/tile_index.hpp"

// Moves boxes between global and shared memory. All of a block's threads call these together.
namespace sumexp::gpu {

#if __CUDA_ARCH__ >= 900
namespace ptx = ::cuda::ptx;
#endif

// Calls `visitor(T{})` with the unsigned type of so many bytes.
template <class Visitor>
__device__ __forceinline__ void visit_word(int bytes, Visitor&& visitor) {
  if (bytes == 1) return visitor(std::uint8_t{});
  if (bytes == 2) return visitor(std::uint16_t{});
  if (bytes == 4) return visitor(std::uint32_t{});
  visitor(std::uint64_t{});
}

template <bool kLoads>
__device__ __forceinline__ void copy_loose_elements(const plan::Staging& staging, const plan::Box& box,
                                                    const plan::Range* ranges) {
  const int threads = static_cast<int>(blockDim.x);
  SUMEXP_NO_UNROLL
  for (int index = static_cast<int>(threadIdx.x); index < staging.loose_elements; index += threads) {
    const plan::Element element = plan::loose_element(staging, box, ranges, index);
    if (element.global == nullptr) continue;
    visit_word(staging.element_bytes, [&]<class Word>(Word) {
      auto* const global = reinterpret_cast<Word*>(element.global);
      __builtin_assume(__isGlobal(global));
      if constexpr (!kLoads) {
        *global = *shared_at<Word>(element.shared);
      } else if constexpr (sizeof(Word) >= 4) {
        __pipeline_memcpy_async(shared_at<Word>(element.shared), global, sizeof(Word));
      } else {
        *shared_at<Word>(element.shared) = *global;
      }
    });
  }
}

// Elements of 1 and 2 bytes have no asynchronous copy, so where there are many, several are loaded at once.
__device__ __forceinline__ void load_narrow_elements(const plan::Staging& staging, const plan::Box& box,
                                                     const plan::Range* ranges) {
  constexpr int kInFlight = 4;
  const int threads = static_cast<int>(blockDim.x);
  const bool is_byte = staging.element_bytes == 1;
  SUMEXP_NO_UNROLL
  for (int index = static_cast<int>(threadIdx.x); index < staging.loose_elements; index += kInFlight * threads) {
    int shared[kInFlight];
    std::uint16_t words[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const plan::Element element = plan::loose_element(staging, box, ranges, index + i * threads);
      shared[i] = element.shared;
      if (element.global == nullptr) continue;
      words[i] = is_byte ? __ldca(reinterpret_cast<std::uint8_t*>(element.global))
                         : __ldca(reinterpret_cast<std::uint16_t*>(element.global));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (shared[i] != 0 && is_byte) *shared_at<std::uint8_t>(shared[i]) = static_cast<std::uint8_t>(words[i]);
      if (shared[i] != 0 && !is_byte) *shared_at<std::uint16_t>(shared[i]) = words[i];
    }
  }
}

// Counts the bytes that the copy engine has yet to deliver.
class ArrivalBarrier {
 public:
  // One thread calls this, and a block-wide barrier follows.
  __device__ void initialize() {
#if __CUDA_ARCH__ >= 900
    ptx::mbarrier_init(&word_, 1);
    ptx::fence_proxy_async(ptx::space_shared);
#endif
  }

  // Starts the reads of a box.
  __device__ __forceinline__ void start_loading(const plan::Staging& staging, const plan::Box& box,
                                                const plan::Range* ranges) {
    if (staging.method == plan::CopyMethod::chunks) {
      plan::for_each_chunk(staging, box, ranges, threadIdx.x, blockDim.x, [](const std::byte* global, int shared) {
        __pipeline_memcpy_async(shared_at<uint4>(shared), global, plan::kChunkBytes);
      });
    }
#if __CUDA_ARCH__ >= 900
    if (staging.method == plan::CopyMethod::bulk) {
      plan::for_each_bulk(
          staging, box, ranges, threadIdx.x, blockDim.x, [&](const std::byte* global, int shared, int bytes) {
            asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(
                             static_cast<unsigned>(__cvta_generic_to_shared(&word_))),
                         "r"(bytes)
                         : "memory");
            ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, shared_at<void>(shared), global, bytes, &word_);
          });
    }
#endif
    if (staging.element_bytes < 4 && staging.loose_elements > static_cast<int>(blockDim.x)) {
      load_narrow_elements(staging, box, ranges);
    } else {
      copy_loose_elements<true>(staging, box, ranges);
    }
  }

  // Returns when all boxes started since the last `round` have arrived. Rounds count from 0.
  __device__ __forceinline__ void await([[maybe_unused]] int round) {
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) ptx::mbarrier_arrive(&word_);
    while (!ptx::mbarrier_try_wait_parity(&word_, round & 1)) {
    }
#endif
  }

 private:
  [[maybe_unused]] std::uint64_t word_;
};

// Writes a box back, once every thread has finished its part of it.
__device__ __forceinline__ void store_box(const plan::Staging& staging, const plan::Box& box) {
#if __CUDA_ARCH__ >= 900
  if (staging.method == plan::CopyMethod::bulk) ptx::fence_proxy_async(ptx::space_shared);
#endif
  __syncthreads();
  if (staging.method == plan::CopyMethod::chunks) {
    plan::for_each_chunk(staging, box, nullptr, threadIdx.x, blockDim.x, [](std::byte* global, int shared) {
      __builtin_assume(__isGlobal(global));
      *reinterpret_cast<uint4*>(global) = *shared_at<uint4>(shared);
    });
  }
  [[maybe_unused]] bool is_sending = false;
#if __CUDA_ARCH__ >= 900
  if (staging.method == plan::CopyMethod::bulk) {
    plan::for_each_bulk(staging, box, nullptr, threadIdx.x, blockDim.x, [&](std::byte* global, int shared, int bytes) {
      ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, global, shared_at<void>(shared), bytes);
      is_sending = true;
    });
  }
#endif
  copy_loose_elements<false>(staging, box, nullptr);
#if __CUDA_ARCH__ >= 900
  if (is_sending) {  // shared memory must outlive the engine's reads
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
  }
#endif
}

}  // namespace sumexp::gpu
