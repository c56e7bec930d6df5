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

// Loads the places, and scores them unless `kIsScored` is false. `operands` say which slots there are, and their
// dtypes. `fetch(Stored{}, slot, keep)` calls `keep(i, value)` with each place's element of an operand.
template <class Variant, bool kIsScored = true, int N, class Operands, class Fetch, class T = typename Variant::T>
__device__ __forceinline__ void load_places(ops::Place<T> (&places)[N], const Operands& operands,
                                            const SettingsArguments<T>& arguments, const ops::Scaling<T>& scaling,
                                            Fetch&& fetch) {
  const auto read = [&]<Slot kSlot>(SlotTag<kSlot>, auto&& take) {
    if constexpr (Variant::may_have(kSlot)) {
      if (!Variant::reads(operands, kSlot)) return;
      const auto meaning = [&](auto value) {
        if constexpr (kSlot == kMask) {
          return mask_hides(value, operands.dtype_in(kMask));
        } else {
          return convert<T>(value);
        }
      };
      Variant::template visit_storage<kSlot>(operands, [&](auto stored) {
        fetch(stored, kSlot, [&](int i, auto value) { take(places[i], meaning(value)); });
      });
    }
  };
  read(SlotTag<kScores>{}, [](auto& place, T value) { place.key = value; });
  read(SlotTag<kFirst>{}, [](auto& place, T value) { place.first = value; });
  read(SlotTag<kSecond>{}, [](auto& place, T value) { place.second = value; });
#pragma unroll
  for (auto& place : places) {
    place.has_exact_gaps = sizeof(typename Variant::Input) == 2;
    place.emits_half = sizeof(typename Variant::Output) == 2;
  }
  if constexpr (kIsScored) {
    const ops::ScoreSteps steps{Variant::kGeneral && Variant::may_have(kScores) && arguments.transforms_x,
                                Variant::reads(operands, kBias), Variant::reads(operands, kMask)};
    ops::score<Variant::Op::kPeaks>(places, steps, scaling, arguments.constants, read);
  }
}

// A bit for each place of a range below 32.
__device__ __forceinline__ unsigned bits_of(plan::Range range) { return (1U << range.end) - (1U << range.begin); }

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
template <bool kFresh = false, bool kRough = false, class Op, class T, int N>
__device__ __forceinline__ void add_places(ops::State<Op, T>& state, ops::Place<T> (&places)[N],
                                           const ops::Scaling<T>& scaling, const ops::Constants<T>& constants) {
  T sums[Op::kSums];
  for (T& sum : sums) sum = T(-0.0);  // the one zero that the compiler may leave out of an addition
#pragma unroll
  for (auto& place : places) {
    ops::weigh(place, state, scaling);
    if constexpr (kRough) {
      Op::fold_roughly(sums, place);
    } else {
      Op::fold(sums, place, constants);
    }
  }
  for (int i = 0; i < Op::kSums; ++i) state.sums()[i] = kFresh ? sums[i] : state.sums()[i] + sums[i];
}

// As add_places, but first raises the peaks to the places' keys.
template <bool kFresh = false, bool kRough = false, class Op, class T, int N>
__device__ __forceinline__ void fold_places(ops::State<Op, T>& state, ops::Place<T> (&places)[N],
                                            const ops::Scaling<T>& scaling, const ops::Constants<T>& constants) {
  if constexpr (Op::kGiven == 0) {
    ops::State<Op, T> highest = kFresh ? ops::State<Op, T>::empty() : state;
    note_peaks(highest, places);
    make_peaks_finite(highest);
    if constexpr (kFresh) {
      state = highest;
    } else {
      ops::raise_peaks(state, highest.peaks(), scaling, places[0].has_exact_gaps);
    }
  }
  add_places<kFresh, kRough>(state, places, scaling, constants);
}

// As fold_places, for places that are yet to be scored with a positive gain. Their peak is found first, so that the
// product with the gain can fuse with the subtraction of the peak.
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
  ops::apply_gain<Op::kPeaks>(top[0], scaling);
  ops::State<Op, T> highest = state;
  note_peaks(highest, top);
  make_peaks_finite(highest);
  ops::raise_peaks(state, highest.peaks(), scaling, places[0].has_exact_gaps);
#pragma unroll
  for (auto& place : places) ops::apply_gain<Op::kPeaks>(place, scaling);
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

// Calls `emit(constants)`. An operation with two gradients gets code for each, so that no place computes both.
template <class Op, class T, class Emit>
__device__ __forceinline__ void for_wanted_gradient(const ops::Constants<T>& constants, Emit&& emit) {
  if constexpr (Op::kHasTwoGradients) {
    ops::Constants<T> known = constants;
    known.gradient_of_first = 1;
    if (constants.gradient_of_first == 1) return emit(known);
    known.gradient_of_first = 0;
    emit(known);
  } else {
    emit(constants);
  }
}

template <class Row, class Op, class T, int N>
__device__ __forceinline__ void emit_places(T (&values)[N], ops::Place<T> (&places)[N], const Row& row,
                                            const ops::State<Op, T>& state, const ops::Scaling<T>& scaling,
                                            const ops::Constants<T>& constants) {
  for_wanted_gradient<Op>(constants, [&](const ops::Constants<T>& known) SUMEXP_INLINE_LAMBDA {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      ops::weigh(places[i], state, scaling);
      values[i] = ops::emit_or_hide<Op>(row, places[i], known);
    }
  });
}

}  // namespace sumexp::gpu
