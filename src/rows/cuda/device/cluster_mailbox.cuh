#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#if __CUDA_ARCH__ >= 900
#include <cuda/ptx>
#endif

#include "runtime/cuda/async_copy.cuh"

namespace sumexp::gpu {

// Lets each block of a cluster post values into all blocks' shared memory, once a turn. Posting and not fetching needs
// no memory fence, and no block has to stay alive for the others.
class ClusterMailbox {
 public:
#if __CUDA_ARCH__ >= 900
  // One thread calls this in each turn, and a block-wide barrier follows.
  __device__ void expect(unsigned bytes, int turn) {
    namespace ptx = ::cuda::ptx;
    if (turn == 0) initialize_barrier(&barrier_);
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barrier_, bytes);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");  // not in CUDA 12.4's cuda::ptx
  }

  // Then every thread calls this, to tell the other blocks that they may post.
  __device__ static void announce() { __cluster_barrier_arrive_relaxed(); }

  // In place of `exchange`, if no block posts.
  __device__ static void decline() { __cluster_barrier_wait(); }

  __device__ static int own_block() { return static_cast<int>(__clusterRelativeBlockRank()); }

  // The lanes that hold `values` share out posting them to `place` in every block. Returns when all posts are in.
  template <class T, int N>
  __device__ __forceinline__ void exchange(const T (&values)[N], T (&place)[N], int lane, int lanes, int blocks,
                                           int turn) {
    namespace ptx = ::cuda::ptx;
    __cluster_barrier_wait();
#pragma unroll 1
    for (int block = lane; block < blocks; block += lanes) {
      auto* const remote = static_cast<T*>(__cluster_map_shared_rank(place, block));
      auto* const barrier = static_cast<std::uint64_t*>(__cluster_map_shared_rank(&barrier_, block));
      for (int i = 0; i < N; ++i) ptx::st_async(remote + i, values[i], barrier);
    }
    await_phase(&barrier_, turn & 1);
  }
#else
  // No plan for an older chip has a cluster.
  __device__ void expect(unsigned /*bytes*/, int /*turn*/) { __trap(); }
  __device__ static void announce() {}
  __device__ static void decline() {}
  __device__ static int own_block() { return 0; }
  template <class... Arguments>
  __device__ void exchange(const Arguments&... /*arguments*/) {}
#endif

 private:
  [[maybe_unused]] std::uint64_t barrier_;
};

}  // namespace sumexp::gpu
