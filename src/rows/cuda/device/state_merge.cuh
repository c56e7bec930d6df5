#pragma once

#include <cuda_runtime.h>

#include "rows/plan/tile_plan.hpp"
#include "rows/state.hpp"

// Merges several states. Peaks are agreed on first, so that each state is rescaled only once.
namespace sumexp::gpu {

// Merges the `count` states that `fetch(i)` gives one thread.
template <int kUnroll, class Op, class T, class Fetch>
__device__ __forceinline__ ops::State<Op, T> merge_all(int count, const ops::Scaling<T>& scaling, Fetch&& fetch) {
  ops::State<Op, T> state = ops::State<Op, T>::empty();
#pragma unroll
  for (int p = 0; p < ops::State<Op, T>::kLevels; ++p) {
#pragma unroll kUnroll
    for (int i = 0; i < count; ++i) state.peaks()[p] = ops::max(state.peaks()[p], fetch(i).peaks()[p]);
  }
#pragma unroll kUnroll
  for (int i = 0; i < count; ++i) {
    ops::State<Op, T> other = fetch(i);
    ops::raise_peaks(other, state.peaks(), scaling);
    for (int s = 0; s < Op::kSums; ++s) state.sums()[s] += other.sums()[s];
  }
  return state;
}

// Calls `exchange(distance)` for each step of a butterfly among 2^bits threads of a warp that lie `spacing` apart, or
// among all its threads.
template <bool kWholeWarp, class Exchange>
__device__ __forceinline__ void for_each_distance(Exchange&& exchange, int spacing = 1, int bits = 0) {
  if constexpr (kWholeWarp) {
#pragma unroll
    for (int distance = 1; distance < plan::kWarp; distance *= 2) exchange(distance);
  } else {
    int distance = spacing;
    SUMEXP_NO_UNROLL
    do {
      exchange(distance);
    } while ((distance *= 2) < spacing << bits);
  }
}

// Merges the states of such threads. The whole warp calls this.
template <bool kWholeWarp, class Op, class T>
__device__ __forceinline__ void merge_in_warp(ops::State<Op, T>& state, const ops::Scaling<T>& scaling, int spacing = 1,
                                              int bits = 0) {
  if constexpr (Op::kPeaks > 0) {
    T peaks[ops::State<Op, T>::kLevels];
    for (int i = 0; i < ops::State<Op, T>::kLevels; ++i) peaks[i] = state.peaks()[i];
    for_each_distance<kWholeWarp>(
        [&](int distance) {
          for (T& peak : peaks) peak = ops::max(peak, __shfl_xor_sync(~0U, peak, distance));
        },
        spacing, bits);
    ops::raise_peaks(state, peaks, scaling);
  }
  for_each_distance<kWholeWarp>(
      [&](int distance) {
        for (int i = 0; i < Op::kSums; ++i) state.sums()[i] += __shfl_xor_sync(~0U, state.sums()[i], distance);
      },
      spacing, bits);
}

}  // namespace sumexp::gpu
