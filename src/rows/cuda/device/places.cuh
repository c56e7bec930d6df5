#pragma once

#include "rows/cuda/device/variant.cuh"
#include "rows/cuda/tile_arguments.hpp"
#include "rows/plan/pack_index.hpp"
#include "rows/state.hpp"

// Applies an operation to a pack of places that one thread holds.
namespace sumexp::gpu {

// A float's sign bit does not make it non-zero.
template <class Word>
__device__ __forceinline__ bool mask_hides(Word word, DType dtype) {
  if constexpr (sizeof(Word) == 1) return word == 0;
  return static_cast<Word>(word << (is_floating(dtype) ? 1 : 0)) == 0;
}

// Loads the places, and scores them unless `kIsScored` is false. `fetch(Stored{}, slot, keep)` calls `keep(i, value)`
// with each one's element of an operand.
template <class Variant, bool kIsScored = true, int N, class Plan, class Fetch, class T = typename Variant::T>
__device__ __forceinline__ void load_places(ops::Place<T> (&places)[N], const TileArguments<T, Plan>& arguments,
                                            const ops::Scaling<T>& scaling, Fetch&& fetch) {
  const plan::LaunchPlan& plan = arguments.plan;
  const auto load = [&]<Slot kSlot>(std::integral_constant<Slot, kSlot>, auto&& keep) {
    if constexpr (Variant::may_have(kSlot)) {
      if (!Variant::reads(plan, kSlot)) return;
      Variant::template visit_storage<kSlot>(
          plan, [&](auto stored) { fetch(stored, kSlot, [&](int i, auto value) { keep(places[i], value); }); });
    }
  };
  load(std::integral_constant<Slot, kScores>{}, [](auto& place, auto value) { place.key = convert<T>(value); });
  load(std::integral_constant<Slot, kFirst>{}, [](auto& place, auto value) { place.first = convert<T>(value); });
  load(std::integral_constant<Slot, kSecond>{}, [](auto& place, auto value) { place.second = convert<T>(value); });
  if (Variant::kGeneral && Variant::may_have(kScores) && arguments.caps) {
#pragma unroll
    for (auto& place : places) ops::cap(place, arguments.constants);
  }
  if (kIsScored && !Variant::reads(plan, kBias)) {
#pragma unroll
    for (auto& place : places) ops::score<typename Variant::Op>(place, scaling);
  }
  load(std::integral_constant<Slot, kBias>{},
       [&](auto& place, auto bias) { ops::score_with_bias(place, scaling, convert<T>(bias)); });
  load(std::integral_constant<Slot, kMask>{},
       [&](auto& place, auto word) { ops::hide(place, mask_hides(word, plan.dtypes[kMask])); });
}

// Leaves a place out of the fold, for one that only fills a pack.
template <class Op, class T>
__device__ __forceinline__ void leave_out(ops::Place<T>& place, bool is_out) {
  ops::hide(place, is_out);
  if (Op::kPeaks == 2 && is_out) place.first = place.key;
}

// Raises the peaks to the places' keys, and leaves the sums alone.
template <class Op, class T, int N>
__device__ __forceinline__ void note_peaks(ops::State<Op, T>& highest, const ops::Place<T> (&places)[N]) {
#pragma unroll
  for (int p = 0; p < Op::kPeaks; ++p) {
#pragma unroll
    for (const auto& place : places) highest.peaks()[p] = ops::max(ops::key_of(place, p), highest.peaks()[p]);
  }
}

template <class Op, class T>
__device__ __forceinline__ void make_peaks_finite(ops::State<Op, T>& state) {
#pragma unroll
  for (int p = 0; p < Op::kPeaks; ++p) state.peaks()[p] = ops::finite_peak(state.peaks()[p]);
}

// Weighs the places under a state's peaks, and adds them to its sums, or with `kFresh` replaces those. Their own sum
// comes first, to keep the running one short.
template <bool kFresh = false, class Op, class T, int N>
__device__ __forceinline__ void add_places(ops::State<Op, T>& state, ops::Place<T> (&places)[N],
                                           const ops::Scaling<T>& scaling, const ops::Constants<T>& constants) {
  T sums[Op::kSums];
  for (T& sum : sums) sum = T(-0.0);  // the one zero that the compiler may leave out of an addition
#pragma unroll
  for (auto& place : places) {
    ops::weigh(place, state, scaling);
    Op::fold(sums, place, constants);
  }
  for (int i = 0; i < Op::kSums; ++i) state.sums()[i] = kFresh ? sums[i] : state.sums()[i] + sums[i];
}

// Likewise, where the places may raise the peaks.
template <bool kFresh = false, class Op, class T, int N>
__device__ __forceinline__ void fold_places(ops::State<Op, T>& state, ops::Place<T> (&places)[N],
                                            const ops::Scaling<T>& scaling, const ops::Constants<T>& constants) {
  ops::State<Op, T> highest = kFresh ? ops::State<Op, T>::empty() : state;
  note_peaks(highest, places);
  make_peaks_finite(highest);
  if constexpr (kFresh) {
    state = highest;
  } else {
    ops::raise_peaks(state, highest.peaks(), scaling);
  }
  add_places<kFresh>(state, places, scaling, constants);
}

// Likewise, for places that are yet to be scored with a positive gain. Their peak is found first, so that the product
// with the gain can fuse with the subtraction of the peak.
template <class Op, class T, int N>
__device__ __forceinline__ void score_and_fold_places(ops::State<Op, T>& state, ops::Place<T> (&places)[N],
                                                      const ops::Scaling<T>& scaling,
                                                      const ops::Constants<T>& constants) {
  ops::Place<T> top[1] = {places[0]};
#pragma unroll
  for (int i = 1; i < N; ++i) {
    top[0].key = ops::max(places[i].key, top[0].key);
    top[0].first = ops::max(places[i].first, top[0].first);
  }
  ops::score<Op>(top[0], scaling);
  ops::State<Op, T> highest = state;
  note_peaks(highest, top);
  make_peaks_finite(highest);
  ops::raise_peaks(state, highest.peaks(), scaling);
#pragma unroll
  for (auto& place : places) ops::score<Op>(place, scaling);
  add_places(state, places, scaling, constants);
}

// For an operation that picks, keeps the key of the target if it is one of the places.
template <class Op, class T, int N>
__device__ __forceinline__ void pick_among(ops::State<Op, T>& state, const ops::Place<T> (&places)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (Op::kPicks && places[i].is_target) ops::pick(state, places[i].key);
  }
}

template <class Row, class Op, class T, int N>
__device__ __forceinline__ void emit_places(T (&values)[N], ops::Place<T> (&places)[N], const Row& row,
                                            const ops::State<Op, T>& state, const ops::Scaling<T>& scaling,
                                            const ops::Constants<T>& constants) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    ops::weigh(places[i], state, scaling);
    values[i] = ops::emit_or_hide<Op>(row, places[i], constants);
  }
}

}  // namespace sumexp::gpu
