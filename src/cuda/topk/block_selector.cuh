#pragma once

#include "cuda/device/shared_memory.cuh"
#include "cuda/topk/keys.cuh"

namespace sumexp::gpu {

// Finds the best of many keys with a whole block, in little time. Groups of threads offer their best keys, so the k-th
// best offer is a floor that at least k keys reach: about 1.4 k of them, with 2 k offers. Those are ranked by counting.
template <class Key>
class BlockSelector {
 public:
  struct Shared {
    Key floors[2];
    int count;
  };

  // `space` has room for a key for each thread, and `capacity` more.
  __device__ __forceinline__ BlockSelector(Shared& shared, Key* space, int capacity)
      : shared_(shared), offers_(space), candidates_(space + blockDim.x), capacity_(capacity) {}

  // Writes the `wanted` best keys to `sorted`. So many reach `floor`, which may be 0. `scan(body)` calls
  // `body(rank, index)` with this thread's share of the keys; the first `sharers` threads have one.
  template <class Scan>
  __device__ __forceinline__ void select(Key* sorted, int wanted, Key floor, int sharers, Scan&& scan) const {
    const int group_bits = min(bits_within(min(sharers, threads()) / (2 * wanted)), 5);
    SUMEXP_NO_UNROLL
    for (bool collects = static_cast<bool>(floor);; collects = true) {
      if (threadIdx.x == 0) shared_ = {};
      __syncthreads();
      Key offer{};
      scan([&](typename Key::Rank rank, typename Key::Index index) {
        const Key key = Key::of(rank, index);
        if (floor > key) return;
        offer = better(offer, key);
        const int at = collects ? atomicAdd(&shared_.count, 1) : capacity_;
        if (at < capacity_) candidates_[at] = key;
      });
      offer = join_lanes(offer, group_bits, [](Key a, Key b) { return better(a, b); });
      if (threadIdx.x % (1U << group_bits) == 0) offers_[threadIdx.x >> group_bits] = offer;
      __syncthreads();

      // If there was no room for all, the offers may raise the floor, and those collected do for certain.
      const bool is_complete = collects && shared_.count <= capacity_;
      SUMEXP_NO_UNROLL
      for (int source = 0; source < (is_complete ? 1 : 2); ++source) {
        const int count = source == 0 ? min(shared_.count, capacity_) : threads() >> group_bits;
        rank_each(source == 0 ? candidates_ : offers_, count, [&](int above, Key key) {
          if (is_complete && above < wanted) sorted[above] = key;
          if (above == wanted - 1 && key) shared_.floors[source] = key;
        });
      }
      __syncthreads();
      floor = better(shared_.floors[0], shared_.floors[1]);
      __syncthreads();
      if (is_complete) return;
    }
  }

 private:
  __device__ static int threads() { return static_cast<int>(blockDim.x); }
  // Of the largest power of two within `count`, or 0.
  __device__ static int bits_within(int count) { return 31 - __clz(count | 1); }

  // Calls `ranked(keys above it, key)` once for each key. Threads to spare share the counting.
  template <class Ranked>
  __device__ __forceinline__ static void rank_each(const Key* keys, int count, Ranked&& ranked) {
    const int lane_bits = min(max(bits_within(threads()) - bits_within(2 * count - 1 | 1), 0), 5);
    const int lane = static_cast<int>(threadIdx.x) & ((1 << lane_bits) - 1);
    SUMEXP_NO_UNROLL
    for (int first = 0; first < count; first += threads() >> lane_bits) {
      const int at = first + (static_cast<int>(threadIdx.x) >> lane_bits);
      const Key key = keys[min(at, count - 1)];
      int above = 0;
#pragma unroll 4
      for (int i = at < count ? lane : count; i < count; i += 1 << lane_bits) above += keys[i] > key ? 1 : 0;
      above = sum_lanes(above, lane_bits);
      if (at < count && lane == 0) ranked(above, key);
    }
  }

  Shared& shared_;
  Key* offers_;
  Key* candidates_;
  int capacity_;
};

}  // namespace sumexp::gpu
