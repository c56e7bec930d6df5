#pragma once

#include <cooperative_groups.h>

#include "cuda/device/letter.cuh"
#include "cuda/device/shared_memory.cuh"
#include "cuda/device/state_merge.cuh"

namespace sumexp::gpu {

// Merges the parts of rows that are spread over more blocks than a cluster has. Each block posts its rows' states in
// letters of its own. A team of threads in one of those blocks merges a row's, and answers in the same letters.
// A row has no more parts than the launch has blocks, and those all run at once, so none waits for ever.
template <class Op, class T>
class GridMerger {
 public:
  using State = ops::State<Op, T>;

  __device__ explicit GridMerger(const plan::TilePlan& plan) : plan_(plan) {}

  // The whole grid calls this first, since the board's memory may hold any stamps. Stamp 0 is never awaited.
  __device__ __forceinline__ unsigned clear() const {
    if (thread() < plan_.rows) letter_of(block(), thread())->post(State::empty(), 0);
    return cooperative_groups::this_grid().barrier_arrive();
  }

  // And then this, with what that returned.
  __device__ __forceinline__ static void await_clearing(unsigned clearing) {
    cooperative_groups::this_grid().barrier_wait(static_cast<unsigned&&>(clearing));
  }

  // The whole block calls this. All rows of a tile have the same scale.
  __device__ __forceinline__ void merge(State& state, const ops::Scaling<T>& scaling, int tile, int part, int row,
                                        bool posts) const {
    const unsigned stamp = 2U * (tile - part) + 1;
    Letter<State>* const own = posts && row < plan_.rows ? letter_of(block(), row) : nullptr;
    if (own != nullptr) own->post(state, stamp);
    const int last_warp_first = (plan_.map.threads - 1 - thread()) / plan::kWarp;
    const int rows_a_warp = plan::kWarp >> plan_.team_bits;
    SUMEXP_NO_UNROLL
    for (int first = (part + last_warp_first * parts()) * rows_a_warp; first < plan_.rows;
         first += plan_.map.threads / plan::kWarp * parts() * rows_a_warp) {
      answer(first + (thread() % plan::kWarp >> plan_.team_bits), block() - part, stamp, scaling);
    }
    // One thread polls for each row, and tells the others.
    State* const told = shared_at<State>(plan_.states_offset) + plan_.map.posted_states();
    State merged[1];
    Letter<State>::await(merged, stamp + 1, [&](int) { return own; });
    if (own != nullptr) told[row] = merged[0];
    __syncthreads();
    state = told[row < plan_.rows ? row : 0];
  }

 private:
  static constexpr int kInFlight = Letter<State>::kChunks == 1 ? 6 : Letter<State>::kChunks == 2 ? 3 : 2;

  [[nodiscard]] __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  [[nodiscard]] __device__ static int block() { return static_cast<int>(blockIdx.x); }
  [[nodiscard]] __device__ int parts() const { return plan_.grid[plan::kAxis].divisor(); }

  // A row's parts may go on from the last block to the first.
  [[nodiscard]] __device__ __forceinline__ Letter<State>* letter_of(int block, int row) const {
    const int wrapped = block < 0 ? block + plan_.blocks : block >= plan_.blocks ? block - plan_.blocks : block;
    return as_global<Letter<State>>(plan_.board) + (wrapped * plan_.rows + row);
  }

  __device__ __forceinline__ void answer(int row, int first_block, unsigned stamp,
                                         const ops::Scaling<T>& scaling) const {
    const int team = 1 << plan_.team_bits;
    const int member = thread() & (team - 1);
    const int count = row < plan_.rows ? parts() : 0;
    State state = State::empty();
    SUMEXP_NO_UNROLL
    for (int first = 0; first < parts(); first += kInFlight * team) {
      State states[kInFlight];
      Letter<State>::await(states, stamp, [&](int i) {
        const int part = first + i * team + member;
        return part < count ? letter_of(first_block + part, row) : nullptr;
      });
      state =
          merge_all<kInFlight + 1, Op>(kInFlight + 1, scaling, [&](int i) { return i == 0 ? state : states[i - 1]; });
    }
    merge_in_warp<false>(state, scaling, 1, plan_.team_bits);
    SUMEXP_NO_UNROLL
    for (int part = member; part < count; part += team) letter_of(first_block + part, row)->post(state, stamp + 1);
  }

  const plan::TilePlan& plan_;
};

}  // namespace sumexp::gpu
