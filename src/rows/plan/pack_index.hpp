#pragma once

#include <type_traits>

#include "rows/plan/tile_index.hpp"

// Which places of a row each lane takes. Tests replay this on the host.
namespace sumexp::plan {

template <int N>
using PackSize = std::integral_constant<int, N>;

// Calls `take(PackSize<N>, place)` for each pack of `range` that falls to `lane`. A pack's places lie a round of the
// lanes apart. Packs fit exactly, so no place needs a bounds check.
template <int kLargest, class Take>
SUMEXP_INLINE void for_each_pack(int lane_bits, int lane, Range range, Take&& take) {
  // Turns that every lane takes, so that lanes diverge only over the last single place.
  int turns = (range.end - range.begin) >> lane_bits;
  int place = range.begin + lane;
  const auto take_all = [&]<int N>(PackSize<N> size) {
    SUMEXP_NO_UNROLL
    for (; turns >= N; turns -= N, place += N << lane_bits) take(size, place);
  };
  if constexpr (kLargest > kGroup) take_all(PackSize<kLargest>{});
  take_all(PackSize<kGroup>{});
  SUMEXP_NO_UNROLL
  for (; place < range.end; place += 1 << lane_bits) take(PackSize<1>{}, place);
}

// Likewise, where a pack has groups that lie a round of the lanes apart, or a single place.
// `phase` is the row's first place's position within an aligned group.
template <int kLargest, class Take>
SUMEXP_INLINE void for_each_pack_of_groups(int lane_bits, int lane, Range range, int phase, Take&& take) {
  const int aligned = range.begin + (-(phase + range.begin) & (kGroup - 1));
  const int body_begin = aligned < range.end ? aligned : range.end;
  const int body_end = body_begin + ((range.end - body_begin) & -kGroup);
  int place = body_begin + lane * kGroup;
  if constexpr (kLargest > kGroup) {
    SUMEXP_NO_UNROLL
    for (int turns = (body_end - body_begin) >> lane_bits; turns >= kLargest; turns -= kLargest) {
      take(PackSize<kLargest>{}, place);
      place += kLargest << lane_bits;
    }
  }
  SUMEXP_NO_UNROLL
  for (; place < body_end; place += kGroup << lane_bits) take(PackSize<kGroup>{}, place);
  // The places before the first group follow on from the last.
  SUMEXP_NO_UNROLL
  for (place = body_end + lane; place < range.end + body_begin - range.begin; place += 1 << lane_bits) {
    take(PackSize<1>{}, place < range.end ? place : place - range.end + range.begin);
  }
}

// How far a pack's i-th place lies from its first.
SUMEXP_INLINE int place_in_pack(bool groups, int lane_bits, int i) {
  return groups ? i % kGroup + (i / kGroup * kGroup << lane_bits) : i << lane_bits;
}

}  // namespace sumexp::plan
