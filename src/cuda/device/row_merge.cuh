#pragma once

#include <cuda_runtime.h>

#include "cuda/device/cluster_mailbox.cuh"
#include "ops/state.hpp"
#include "plan/tile_plan.hpp"

namespace sumexp::gpu {

// Merges the states of the threads that share a row, so that each ends with the row's.
template <class Op, class T>
class RowMerger {
 public:
  using State = ops::State<Op, T>;

  __device__ RowMerger(const plan::ThreadMap& map, int lane, int slot, const ops::Scaling<T>& scaling)
      : map_(map), lane_(lane), slot_(slot), scaling_(scaling) {}

  // This thread's share of `count` states, where `fetch(i)` gives one.
  template <class Fetch>
  __device__ __forceinline__ State gather(int count, int lane, int lanes, Fetch&& fetch) const {
    State state = State::empty();
    if (lane < count) state = fetch(lane);
    SUMEXP_NO_UNROLL
    for (int i = lane + lanes; i < count; i += lanes) ops::merge(state, fetch(i), scaling_);
    return state;
  }

  // The whole block calls this together. `buffer` has room for a state for each warp of each row.
  __device__ __forceinline__ void across_lanes(State& state, State* buffer) const {
    if (map_.lane_bits == 0) return;
    across_warp(state, map_.warp_lane_bits);
    if (map_.warp_lane_bits == map_.lane_bits) return;
    if (warp_lane() == 0) buffer[(lane_ >> map_.warp_lane_bits) * map_.slots() + slot_] = state;
    __syncthreads();
    state = within_each_warp(map_.lane_bits - map_.warp_lane_bits, 1 << (map_.lane_bits - map_.warp_lane_bits),
                             [&](int warp) { return buffer[warp * map_.slots() + slot_]; });
  }

  // The whole cluster calls this together, after across_lanes. `buffer` is that one's, with as much room again, and
  // then a state for each row of each block.
  __device__ __forceinline__ void across_cluster(State& state, int blocks, State* buffer,
                                                 ClusterMailbox& mailbox) const {
    const int warp_states = map_.warp_lane_bits < map_.lane_bits ? map_.threads >> map_.warp_lane_bits : 0;
    State* const received = buffer + 2 * warp_states + slot_;
    mailbox.exchange(state.fields, received[ClusterMailbox::own_block() * map_.slots()].fields, lane_, map_.lanes(),
                     blocks);
    const auto fetch = [&](int block) { return received[block * map_.slots()]; };
    if (blocks <= 4 << map_.warp_lane_bits) {
      state = within_each_warp(32 - __clz(blocks - 1), blocks, fetch);
    } else {
      state = gather(blocks, lane_, map_.lanes(), fetch);
      across_lanes(state, buffer + warp_states);
    }
  }

 private:
  [[nodiscard]] __device__ int warp_lane() const { return lane_ & ((1 << map_.warp_lane_bits) - 1); }

  // Every warp merges all `count` states for itself, which needs no further barrier. 2^count_bits covers them.
  template <class Fetch>
  __device__ __forceinline__ State within_each_warp(int count_bits, int count, Fetch&& fetch) const {
    const int bits = min(count_bits, map_.warp_lane_bits);
    State state = gather(count, lane_ & ((1 << bits) - 1), 1 << bits, fetch);
    across_warp(state, bits);
    return state;
  }

  // Agrees on the peaks first, so that each lane rescales only once.
  __device__ __forceinline__ void across_warp(State& state, int bits) const {
    const int first = 1 << map_.lane_shift;
    const int end = first << bits;
    if constexpr (Op::kPeaks > 0) {
      T peaks[Op::kPeaks];
      for (int i = 0; i < Op::kPeaks; ++i) peaks[i] = state.peaks()[i];
      SUMEXP_NO_UNROLL
      for (int distance = first; distance < end; distance *= 2) {
        for (T& peak : peaks) peak = ops::max(peak, __shfl_xor_sync(~0U, peak, distance));
      }
      ops::raise_peaks(state, peaks, scaling_);
    }
    SUMEXP_NO_UNROLL
    for (int distance = first; distance < end; distance *= 2) {
      for (int i = 0; i < Op::kSums; ++i) state.sums()[i] += __shfl_xor_sync(~0U, state.sums()[i], distance);
    }
  }

  const plan::ThreadMap& map_;
  int lane_;
  int slot_;
  const ops::Scaling<T>& scaling_;
};

}  // namespace sumexp::gpu
