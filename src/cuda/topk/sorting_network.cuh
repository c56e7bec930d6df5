#pragma once

#include "cuda/topk/keys.cuh"

// Sorts keys in registers, the best first. A team of 2^n neighbouring lanes holds one list, a pack of keys in each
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

// Each key meets one of the lane across `mask`, and keeps the better or the worse. With kMirrors, the first meets the
// last.
template <bool kMirrors, class Key>
__device__ __forceinline__ void meet_across(KeyPack<Key>& keys, const KeyPack<Key>& offered, int mask,
                                            bool keeps_better) {
  KeyPack<Key> others;
#pragma unroll
  for (int i = 0; i < plan::kTopkPack; ++i) others[i] = offered[kMirrors ? plan::kTopkPack - 1 - i : i];
#pragma unroll
  for (int i = 0; i < plan::kTopkPack; ++i) keys[i] = better_or_worse(keeps_better, others[i].across(mask), keys[i]);
}

// Sorts a bitonic list.
template <class Key>
__device__ __forceinline__ void sort_bitonic(KeyPack<Key>& keys, int team) {
  SUMEXP_NO_UNROLL
  for (int mask = team / 2; mask > 0; mask /= 2) meet_across<false>(keys, keys, mask, (threadIdx.x & mask) == 0);
#pragma unroll
  for (int distance = plan::kTopkPack / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (int i = 0; i < plan::kTopkPack; ++i) {
      if ((i & distance) == 0) put_in_order(keys[i], keys[i + distance]);
    }
  }
}

template <class Key>
__device__ __forceinline__ void sort_list(KeyPack<Key>& keys, int team, int count = plan::kTopkPack) {
  sort_pack(keys, count);
  SUMEXP_NO_UNROLL
  for (int half = 1; half < team; half *= 2) {
    meet_across<true>(keys, keys, 2 * half - 1, (threadIdx.x & half) == 0);
    sort_bitonic(keys, half);
  }
}

// Keeps the better half of a team's two lists.
template <class Key>
__device__ __forceinline__ void merge_lists(KeyPack<Key>& keys, const KeyPack<Key>& offered, int team) {
  if (team == 1) {
#pragma unroll
    for (int i = 0; i < plan::kTopkPack; ++i) keys[i] = better(keys[i], offered[plan::kTopkPack - 1 - i]);
  } else {
    meet_across<true>(keys, offered, team - 1, true);
  }
  sort_bitonic(keys, team);
}

// Leaves each team with the best keys of so many packs. The lanes take turns to call `fill(pack, keys)`, also for packs
// past the last. It gives at most `count` keys, and zeros for the rest.
template <class Key, class Fill>
__device__ __forceinline__ void keep_best(KeyPack<Key>& best, int packs, int count, int lanes, int team, Fill&& fill) {
  const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
  fill(lane, best);
  sort_list(best, team, count);
  SUMEXP_NO_UNROLL
  for (int first = lanes; first < packs; first += lanes) {
    KeyPack<Key> fresh;
    fill(first + lane, fresh);
    sort_list(fresh, team);
    merge_lists(best, fresh, team);
  }
  SUMEXP_NO_UNROLL
  for (int distance = team; distance < lanes; distance *= 2) {
    meet_across<true>(best, best, distance | (team - 1), true);
    sort_bitonic(best, team);
  }
}

}  // namespace sumexp::gpu
