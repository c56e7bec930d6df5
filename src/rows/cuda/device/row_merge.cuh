#pragma once

#include <cuda_runtime.h>

#include "rows/cuda/device/cluster_mailbox.cuh"
#include "rows/cuda/device/state_merge.cuh"
#include "rows/cuda/device/tile_row.cuh"

namespace sumexp::gpu {

template <class State>
__device__ __forceinline__ void expect_states(const plan::LaunchPlan& plan, ClusterMailbox& mailbox, int turn = 0) {
  mailbox.expect(plan.tile_counts[plan::kAxis].divisor() * plan.map.teams * sizeof(State), turn);
}

// For a kernel that keeps nothing else in the header of its shared memory. The whole block calls this.
template <class State>
__device__ __forceinline__ ClusterMailbox& open_mailbox(const plan::LaunchPlan& plan) {
  ClusterMailbox& mailbox = *shared_at<ClusterMailbox>(0);
  if (plan.parts != plan::Parts::cluster) return mailbox;
  if (threadIdx.x == 0) expect_states<State>(plan, mailbox);
  __syncthreads();
  return mailbox;
}

// Merges the states of the threads that share a row, so that each ends with the row's. With `kIsBrief`, for a kernel
// whose time is latency, all threads have teams and there is only one barrier.
template <class Op, class T, bool kIsBrief = false>
class RowMerger {
 public:
  using State = ops::State<Op, T>;

  // A thread without a team reads the first one's states, and has no lane to post for.
  __device__ RowMerger(const plan::LaunchPlan& plan, int lane, int team, const ops::Scaling<T>& scaling)
      : plan_(plan),
        map_(plan.map),
        lane_(kIsBrief || team < map_.teams ? lane : kNoLane),
        team_(kIsBrief || team < map_.teams ? team : 0),
        scaling_(scaling) {}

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
      state = merge_all<kInFlight + 1, Op>(kInFlight + 1, scaling_, [&](int i) { return states[i]; });
    }
    return state;
  }

  // The whole block calls this together. With `is_warps`, the state is already that of the row's lanes in this warp.
  __device__ __forceinline__ void across_lanes(State& state, bool is_warps = false) const {
    if (map_.lane_bits == 0) return;
    if (!is_warps && map_.warp_lane_bits == kWarpBits) {
      merge_in_warp<true>(state, scaling_);
    } else if (!is_warps && map_.warp_lane_bits > 0) {
      merge_in_warp<false>(state, scaling_, map_.columns.divisor(), map_.warp_lane_bits);
    }
    if (map_.warp_lane_bits == map_.lane_bits) return;
    State* const posted = shared_at<State>(plan_.states_offset) + team_;
    const int own = (lane_ & ((1 << map_.warp_lane_bits) - 1)) == 0 ? lane_ >> map_.warp_lane_bits : kNoLane;
    int count = 1 << (map_.lane_bits - map_.warp_lane_bits);
    if (own < count) posted[own * map_.teams] = state;
    __syncthreads();
    // While there are many states, ever fewer threads merge four each.
    SUMEXP_NO_UNROLL
    while (!kIsBrief && count > 4 && map_.warp_lane_bits < kWarpBits) {
      count /= 4;
      const auto fetch = [&](int i) { return posted[(own + i * count) * map_.teams]; };
      if (own < count) posted[own * map_.teams] = merge_all<4, Op>(4, scaling_, fetch);
      __syncthreads();
    }
    state = merge_posted(posted, count);
  }

  // Also merges across the cluster, if there is one. All its threads call this together.
  __device__ __forceinline__ void across_lanes_and_blocks(State& state, ClusterMailbox& mailbox, int turn = 0,
                                                          bool is_warps = false) const {
    across_lanes(state, is_warps);
    if (plan_.parts != plan::Parts::cluster) return;
    const int blocks = plan_.tile_counts[plan::kAxis].divisor();
    State* const posted = shared_at<State>(plan_.states_offset) + map_.posted_states() + team_;
    mailbox.exchange(state.fields, posted[ClusterMailbox::own_block() * map_.teams].fields, lane_, map_.lanes(), blocks,
                     turn);
    state = merge_posted(posted, blocks);
  }

 private:
  static constexpr int kWarpBits = 5;
  static constexpr int kNoLane = 1 << 30;

  // Every warp merges them for itself, which needs no further barrier.
  __device__ __forceinline__ State merge_posted(const State* posted, int count) const {
    const auto fetch = [&](int i) { return posted[i * map_.teams]; };
    if (count == 2) return merge_all<2, Op>(2, scaling_, fetch);
    if (count == 4) return merge_all<4, Op>(4, scaling_, fetch);
    if (map_.warp_lane_bits < kWarpBits) return merge_all<4, Op>(count, scaling_, fetch);
    const int own = lane_ % plan::kWarp;
    State state = own < count ? fetch(own) : State::empty();
    merge_in_warp<true>(state, scaling_);
    return state;
  }

  const plan::LaunchPlan& plan_;
  const plan::ThreadMap& map_;
  int lane_;
  int team_;
  const ops::Scaling<T>& scaling_;
};

}  // namespace sumexp::gpu
