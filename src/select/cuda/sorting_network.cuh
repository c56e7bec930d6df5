#pragma once

#include "select/cuda/keys.cuh"

// Sorts keys in registers, the best first. 2^n neighbouring lanes hold one list, a pack of keys in each
// lane. The whole warp calls these functions together.
namespace sumexp::gpu {

template <class Key>
using KeyPack = Key[plan::kTopkPack];

template <class Key>
__device__ __forceinline__ void put_in_order(Key& first, Key& second) {
  const bool swaps = second > first;
  const Key earlier = either(swaps, second, first);
  second = either(swaps, first, second);
  first = earlier;
}

// Batcher's odd-even merge sort. Only the first `count` keys may be out of order.
template <class Key>
__device__ __forceinline__ void sort_pack(KeyPack<Key>& keys, int count) {
  const auto order = [&](int a, int b) { put_in_order(keys[a], keys[b]); };
  const auto sort_four = [&](int i) {
    order(i, i + 1), order(i + 2, i + 3), order(i, i + 2), order(i + 1, i + 3), order(i + 1, i + 2);
  };
  sort_four(0);
  if (count <= 4) return;
  sort_four(4);
  order(0, 4), order(1, 5), order(2, 6), order(3, 7), order(2, 4), order(3, 5), order(1, 2), order(3, 4), order(5, 6);
}

// Each of the first N keys meets one of the lane across `mask`, and keeps the better or the worse. With kMirrors, the
// first meets the last.
template <int N, bool kMirrors, class Key>
__device__ __forceinline__ void meet_across(KeyPack<Key>& keys, const KeyPack<Key>& offered, int mask,
                                            bool keeps_better) {
  Key others[N];
#pragma unroll
  for (int i = 0; i < N; ++i) others[i] = offered[kMirrors ? N - 1 - i : i].across(mask);
#pragma unroll
  for (int i = 0; i < N; ++i) keys[i] = better_or_worse(keeps_better, others[i], keys[i]);
}

// Sorts a bitonic list with N keys in each lane.
template <int N, class Key>
__device__ __forceinline__ void sort_bitonic(KeyPack<Key>& keys, int list_lanes) {
  SUMEXP_NO_UNROLL
  for (int mask = list_lanes / 2; mask > 0; mask /= 2)
    meet_across<N, false>(keys, keys, mask, (threadIdx.x & mask) == 0);
#pragma unroll
  for (int distance = N / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if ((i & distance) == 0) put_in_order(keys[i], keys[i + distance]);
    }
  }
}

template <class Key>
__device__ __forceinline__ void sort_list(KeyPack<Key>& keys, int list_lanes, int count = plan::kTopkPack) {
  sort_pack(keys, count);
  SUMEXP_NO_UNROLL
  for (int half = 1; half < list_lanes; half *= 2) {
    meet_across<plan::kTopkPack, true>(keys, keys, 2 * half - 1, (threadIdx.x & half) == 0);
    sort_bitonic<plan::kTopkPack>(keys, half);
  }
}

// Keeps the best of many keys, at least `wanted` of them, in each list.
template <class Key>
class BestKeys {
 public:
  __device__ __forceinline__ BestKeys(int wanted, int list_lanes) : wanted_(wanted), list_lanes_(list_lanes) {}

  // Only the first `count` keys may be other than zeros.
  __device__ __forceinline__ void take(KeyPack<Key>& fresh, int count, bool is_first) {
    visit_length([&]<int N>(int list_lanes) {
      sort_list(fresh, list_lanes, count);
      if (is_first) {
#pragma unroll
        for (int i = 0; i < N; ++i) keys_[i] = fresh[i];
        return;
      }
      if (list_lanes == 1) {
#pragma unroll
        for (int i = 0; i < N; ++i) keys_[i] = better(keys_[i], fresh[N - 1 - i]);
      } else {
        meet_across<N, true>(keys_, fresh, list_lanes - 1, true);
      }
      sort_bitonic<N>(keys_, list_lanes);
    });
  }

  // Joins the lists of so many lanes, of which only the first `busy` have keys, and writes the wanted keys.
  __device__ __forceinline__ void finish(int lanes, int busy, Key* sorted) {
    const int first = (static_cast<int>(threadIdx.x) & (lanes - 1)) * plan::kTopkPack;
    visit_length([&]<int N>(int list_lanes) {
      SUMEXP_NO_UNROLL
      for (int distance = list_lanes; distance < min(lanes, busy); distance *= 2) {
        meet_across<N, true>(keys_, keys_, distance | (list_lanes - 1), true);
        sort_bitonic<N>(keys_, list_lanes);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < wanted_ - first) sorted[first + i] = keys_[i];
      }
      __syncwarp();
    });
  }

 private:
  // A short list needs only a part of each network, and the compiler drops the rest.
  template <class Visitor>
  __device__ __forceinline__ void visit_length(Visitor&& visitor) const {
    if (wanted_ <= 2) return visitor.template operator()<2>(1);
    if (wanted_ <= 4) return visitor.template operator()<4>(1);
    visitor.template operator()<plan::kTopkPack>(list_lanes_);
  }

  int wanted_;
  int list_lanes_;
  KeyPack<Key> keys_{};
};

}  // namespace sumexp::gpu
