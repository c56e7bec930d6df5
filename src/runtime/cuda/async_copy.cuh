#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstdint>

#include "core/portable.hpp"
#include "runtime/cuda/shared_memory.cuh"

// For sm_120, ptxas makes a bulk copy to shared::cluster a call into the driver.
// PTX has had shared::cta as a destination since CUDA 12.8.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define SUMEXP_OWN_SHARED_MEMORY "shared::cta"
#else
#define SUMEXP_OWN_SHARED_MEMORY "shared::cluster"
#endif

// The copy instructions of each generation of chips. Shared memory goes by byte offset.
namespace sumexp::gpu {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasCopyEngine = true;
#else
inline constexpr bool kHasCopyEngine = false;
#endif

// Starts to read an aligned packet, of which the first `bytes` are wanted. The rest is read too, unless it lies past
// `end`. The L2 cache takes the whole line, which the neighbours of a narrow column tile then find there.
__device__ __forceinline__ void load_packet(int shared, std::byte* global, int bytes, const std::byte* end) {
  if (bytes < static_cast<int>(sizeof(uint4)) && global > end - sizeof(uint4)) {
    SUMEXP_NO_UNROLL
    for (int i = 0; i < bytes; ++i) *shared_at<std::byte>(shared + i) = global[i];
    return;
  }
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared_address(shared_at<void>(shared))),
               "l"(global)
               : "memory");
#else
  *shared_at<uint4>(shared) = *as_global<uint4>(global);
#endif
}

// Harmless even while the memory is still being written, since all accesses meet in the L2 cache.
__device__ __forceinline__ void prefetch_in_bulk(const std::byte* global, int bytes) {
  if constexpr (kHasCopyEngine) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

__device__ __forceinline__ void prefetch_line(const std::byte* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// A last use leaves the L2 cache to the data that is still to be read.
__device__ __forceinline__ std::uint64_t cache_policy(bool is_last_use) {
  std::uint64_t policy = 0;
  if constexpr (kHasCopyEngine) {
    if (is_last_use) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    } else {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    }
  }
  return policy;
}

__device__ __forceinline__ void show_writes_to_copy_engine() {
  if constexpr (kHasCopyEngine) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void store_in_bulk(std::byte* global, int shared, int bytes, bool is_last_use) {
  if constexpr (kHasCopyEngine) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(global),
                 "r"(shared_address(shared_at<void>(shared))), "r"(bytes), "l"(cache_policy(is_last_use))
                 : "memory");
  }
}

// Shared memory must outlive the engine's reads of it.
__device__ __forceinline__ void await_bulk_stores() {
  if constexpr (kHasCopyEngine)
    asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

// An mbarrier whose phases each take one arrival.
__device__ __forceinline__ void initialize_barrier(std::uint64_t* barrier) {
  if constexpr (kHasCopyEngine)
    asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared_address(barrier)) : "memory");
}

// Waits until an mbarrier's phase with this parity is over.
__device__ __forceinline__ void await_phase(const std::uint64_t* barrier, int parity) {
  if constexpr (kHasCopyEngine) {
    for (int is_over = 0; is_over == 0;) {
      asm volatile("{ .reg .pred over; mbarrier.try_wait.parity.shared.b64 over, [%1], %2; selp.b32 %0, 1, 0, over; }"
                   : "=r"(is_over)
                   : "r"(shared_address(barrier)), "r"(parity)
                   : "memory");
    }
  }
}

// Counts the bytes that the copy engine has yet to deliver.
class ArrivalBarrier {
 public:
  // One thread calls this, and a block-wide barrier follows.
  __device__ void initialize() {
    initialize_barrier(&word_);
    show_writes_to_copy_engine();
  }

  __device__ __forceinline__ void load_in_bulk(int shared, const std::byte* global, int bytes, bool is_last_use) {
    if constexpr (kHasCopyEngine) {
      asm volatile(
          "mbarrier.expect_tx.shared.b64 [%3], %2;\n"
          "cp.async.bulk." SUMEXP_OWN_SHARED_MEMORY
          ".global.mbarrier::complete_tx::bytes.L2::cache_hint "
          "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared_at<void>(shared))),
          "l"(global), "r"(bytes), "r"(shared_address(&word_)), "l"(cache_policy(is_last_use))
          : "memory");
    }
  }

  // The whole block calls this. It returns when all reads of this round, counted from 0, have arrived.
  __device__ __forceinline__ void await(int round) {
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
    if constexpr (kHasCopyEngine) {
      if (threadIdx.x == 0)
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&word_)) : "memory");
    }
    await_phase(&word_, round & 1);
  }

 private:
  std::uint64_t word_;
};

}  // namespace sumexp::gpu
