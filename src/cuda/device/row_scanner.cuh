#pragma once

#include "cuda/device/tile_row.cuh"
#include "plan/topk_plan.hpp"

namespace sumexp::gpu {

// Reads a row's places straight from global memory, for top-k.
template <class Variant, class Index>
struct RowScanner {
  using T = typename Variant::T;
  using Pack = ops::Place<T>[plan::kScanPack];

  const TileArguments<T>& arguments;
  const plan::SelectionPlan& plan;
  const TileRow<Variant>& row;
  int lane;

  // Of N places a team's width apart, the first `count` exist. The others come out hidden.
  template <int N>
  __device__ __forceinline__ void load(Index first, int count, ops::Place<T> (&places)[N]) const {
    load_places<Variant>(places, arguments, row.inputs.scaling, [&]<class Stored>(Stored, Slot slot, auto&& keep) {
      std::byte* address = row.values.address(slot, first);
      const std::int64_t step = arguments.plan.strides[plan::kAxis][slot] * (1 << plan.team_bits);
#pragma unroll
      for (int i = 0; i < N; ++i, address += step) keep(i, i < count ? *as_global<Stored>(address) : Stored{});
    });
    const int kept = min(count, turns_below(first, static_cast<Index>(row.extent.length)));
    if (kept >= N) return;
#pragma unroll
    for (int i = 0; i < N; ++i) ops::hide(places[i], i >= kept);
  }

  [[nodiscard]] __device__ __forceinline__ ops::Place<T> place_at(Index index) const {
    ops::Place<T> place[1];
    load(index, 1, place);
    return place[0];
  }

  // Calls `body(first, count, pack)` for this lane's packs of `entries` parts, which `part_of(entry)` names.
  template <class PartOf, class Body>
  __device__ __forceinline__ void for_each_pack(int entries, PartOf&& part_of, Body&& body) const {
    const int teams = arguments.plan.map.lanes() >> plan.team_bits;
    SUMEXP_NO_UNROLL
    for (int item = lane >> plan.team_bits; item < entries * plan.pieces.divisor(); item += teams) {
      const auto [entry, piece] = plan.pieces.divide(item);
      const Index part_begin = static_cast<Index>(part_of(entry)) * plan.part_places;
      const Index first =
          part_begin + (piece * plan::kScanPack << plan.team_bits) + (lane & ((1 << plan.team_bits) - 1));
      const int count = turns_below(first, min(part_begin + plan.part_places, static_cast<Index>(plan.width)));
      Pack pack;
      load(first, count, pack);
      body(first, count, pack);
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int turns_below(Index first, Index end) const {
    return first < end ? static_cast<int>(min(((end - first - 1) >> plan.team_bits) + 1, Index{plan::kScanPack})) : 0;
  }
};

}  // namespace sumexp::gpu
