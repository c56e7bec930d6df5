#pragma once

#include <cuda_runtime.h>

#include "cuda/device/cluster_mailbox.cuh"
#include "cuda/device/tile_row.cuh"

namespace sumexp::gpu {

// Merges the states of the threads that share a row, so that each ends with the row's. Peaks are agreed on first, so
// that each state is rescaled only once.
template <class Op, class T>
class RowMerger {
 public:
  using State = ops::State<Op, T>;

  __device__ RowMerger(const plan::TilePlan& plan, int lane, int slot, const ops::Scaling<T>& scaling)
      : plan_(plan), map_(plan.map), lane_(lane), slot_(slot), scaling_(scaling) {}

  // One thread calls this, and a block-wide barrier follows.
  __device__ static void prepare(const plan::TilePlan& plan, ClusterMailbox& mailbox) {
    if (plan.parts != plan::Parts::cluster) return;
    mailbox.expect(plan.grid[plan::kAxis].divisor() * plan.map.slots() * sizeof(State));
  }

  // This lane's share of a row's states in kStatesIn.
  template <class Values>
  __device__ __forceinline__ State gather(const Values& values, int count) const {
    constexpr int kInFlight = 4;
    State state = State::empty();
    SUMEXP_NO_UNROLL
    for (int first = lane_; first < count; first += kInFlight * map_.lanes()) {
      State states[kInFlight + 1] = {state};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned index = first + i * map_.lanes();
        states[i + 1] = index < count ? *values.template address<State>(kStatesIn, index) : State::empty();
      }
      state = merge_all<kInFlight + 1>(kInFlight + 1, [&](int i) { return states[i]; });
    }
    return state;
  }

  // The whole block calls this together.
  __device__ __forceinline__ void across_lanes(State& state) const {
    if (map_.lane_bits == 0) return;
    across_warp(state);
    if (map_.warp_lane_bits == map_.lane_bits) return;
    State* const posted = shared_at<State>(plan_.states_offset) + slot_;
    if ((lane_ & ((1 << map_.warp_lane_bits) - 1)) == 0) posted[(lane_ >> map_.warp_lane_bits) * map_.slots()] = state;
    __syncthreads();
    state = merge_posted(posted, 1 << (map_.lane_bits - map_.warp_lane_bits));
  }

  // And the whole cluster this, if there is one.
  __device__ __forceinline__ void across_lanes_and_blocks(State& state, ClusterMailbox& mailbox) const {
    across_lanes(state);
    if (plan_.parts != plan::Parts::cluster) return;
    const int blocks = plan_.grid[plan::kAxis].divisor();
    const int of_warps = map_.warp_lane_bits < map_.lane_bits ? map_.threads >> map_.warp_lane_bits : 0;
    State* const posted = shared_at<State>(plan_.states_offset) + of_warps + slot_;
    mailbox.exchange(state.fields, posted[ClusterMailbox::own_block() * map_.slots()].fields, lane_, map_.lanes(),
                     blocks);
    state = merge_posted(posted, blocks);
  }

 private:
  static constexpr int kWarpBits = 5;

  template <int kUnroll, class Fetch>
  __device__ __forceinline__ State merge_all(int count, Fetch&& fetch) const {
    State state = State::empty();
#pragma unroll
    for (int p = 0; p < Op::kPeaks; ++p) {
#pragma unroll kUnroll
      for (int i = 0; i < count; ++i) state.peaks()[p] = ops::max(state.peaks()[p], fetch(i).peaks()[p]);
    }
#pragma unroll kUnroll
    for (int i = 0; i < count; ++i) {
      State other = fetch(i);
      ops::raise_peaks(other, state.peaks(), scaling_);
      for (int s = 0; s < Op::kSums; ++s) state.sums()[s] += other.sums()[s];
    }
    return state;
  }

  // Every warp merges them for itself, which needs no further barrier.
  __device__ __forceinline__ State merge_posted(const State* posted, int count) const {
    const int pitch = map_.slots();
    if (count == 2) return merge_all<2>(2, [&](int i) { return posted[i * pitch]; });
    if (count == 4) return merge_all<4>(4, [&](int i) { return posted[i * pitch]; });
    if (map_.warp_lane_bits < kWarpBits) return merge_all<4>(count, [&](int i) { return posted[i * pitch]; });
    const int own = lane_ % plan::kWarp;
    State state = own < count ? posted[own * pitch] : State::empty();
    across<true>(state);
    return state;
  }

  __device__ __forceinline__ void across_warp(State& state) const {
    if (map_.warp_lane_bits == kWarpBits) return across<true>(state);
    if (map_.warp_lane_bits > 0) across<false>(state);
  }

  template <bool kWholeWarp>
  __device__ __forceinline__ void across(State& state) const {
    const auto for_each_distance = [&](auto&& exchange) {
      if constexpr (kWholeWarp) {
#pragma unroll
        for (int distance = 1; distance < plan::kWarp; distance *= 2) exchange(distance);
      } else {
        int distance = 1 << map_.lane_shift;
        SUMEXP_NO_UNROLL
        do {
          exchange(distance);
        } while ((distance *= 2) < 1 << (map_.lane_shift + map_.warp_lane_bits));
      }
    };
    if constexpr (Op::kPeaks > 0) {
      T peaks[Op::kPeaks];
      for (int i = 0; i < Op::kPeaks; ++i) peaks[i] = state.peaks()[i];
      for_each_distance([&](int distance) {
        for (T& peak : peaks) peak = ops::max(peak, __shfl_xor_sync(~0U, peak, distance));
      });
      ops::raise_peaks(state, peaks, scaling_);
    }
    for_each_distance([&](int distance) {
      for (int i = 0; i < Op::kSums; ++i) state.sums()[i] += __shfl_xor_sync(~0U, state.sums()[i], distance);
    });
  }

  const plan::TilePlan& plan_;
  const plan::ThreadMap& map_;
  int lane_;
  int slot_;
  const ops::Scaling<T>& scaling_;
};

}  // namespace sumexp::gpu
