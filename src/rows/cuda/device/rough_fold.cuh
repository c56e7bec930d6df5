#pragma once

#include "rows/cuda/device/row_merge.cuh"

namespace sumexp::gpu {

// The state of those of a row's lanes that share a warp, for an operation with a rough fold. They agree on their peaks
// first, so that nothing is rebased, and fold again in full if the rough state is not enough. The whole warp calls
// this.
template <class Op, class Share, class T>
__device__ __forceinline__ ops::State<Op, T> fold_roughly_or_fully(const Share& share, const plan::ThreadMap& map,
                                                                   const ops::Scaling<T>& scaling) {
  const auto in_warp = [&](auto&& exchange) SUMEXP_INLINE_LAMBDA {
    if (1 << map.warp_lane_bits == plan::kWarp) {
      for_each_distance<true>(exchange);
    } else if (map.warp_lane_bits > 0) {
      for_each_distance<false>(exchange, map.columns.divisor(), map.warp_lane_bits);
    }
  };
  const auto add_up = [&](ops::State<Op, T>& state, int sums) SUMEXP_INLINE_LAMBDA {
    in_warp([&](int distance) SUMEXP_INLINE_LAMBDA {
#pragma unroll
      for (int i = 0; i < sums; ++i) state.sums()[i] += __shfl_xor_sync(~0U, state.sums()[i], distance);
    });
  };

  ops::State<Op, T> start = share.peaks();
  // Where the two peaks lie about as far apart in every lane, the rough fold would be in vain.
  const T apart = (start.peaks()[0] - start.peaks()[1]) * scaling.scale;
  const bool seems_close =
      1 << map.warp_lane_bits == plan::kWarp && __all_sync(~0U, ops::abs(apart - __shfl_xor_sync(~0U, apart, 1)) < 1);
  in_warp([&](int distance) SUMEXP_INLINE_LAMBDA {
    for (int i = 0; i < Op::kPeaks; ++i)
      start.peaks()[i] = ops::max(start.peaks()[i], __shfl_xor_sync(~0U, start.peaks()[i], distance));
  });

  ops::State<Op, T> rough = start;
  if (!seems_close) {
    share.template add_to<true>(rough);
    add_up(rough, Op::kRoughSums);
  }
  const bool is_enough = !seems_close && Op::complete(rough.sums(), scaling);
  if (__all_sync(~0U, is_enough)) return rough;
  if (!is_enough) share.template add_to<false>(start);
  add_up(start, Op::kSums);
  return is_enough ? rough : start;
}

}  // namespace sumexp::gpu
