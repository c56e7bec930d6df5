#pragma once

#include <type_traits>

#include "core/convert.hpp"
#include "cuda/device/box_copy.cuh"
#include "ops/state.hpp"

namespace sumexp::gpu {

// In place of a storage type: a kernel that takes every dtype and score option, and chooses among them by branches
// that are uniform and taken once for a whole pack of places.
struct General {};

// What a kernel knows when it is compiled. With a storage type, all arrays of places have it, and no option is set.
template <class OpType, class Accumulator, class StorageType>
struct Variant {
  using Op = OpType;
  using T = Accumulator;
  using Storage = StorageType;
  static constexpr bool kGeneral = std::is_same_v<Storage, General>;

  static constexpr bool may_have(Slot slot) {
    switch (slot) {
      case kScores: return Op::kPeaks > 0 || (kGeneral && Op::kEmits);
      case kFirst: return Op::kOperands >= 1;
      case kSecond: return Op::kOperands >= 2;
      case kOut: return Op::kEmits;
      case kTemperature: return kGeneral;
      case kBias:
      case kMask:
      case kLengths:
      case kQuery: return kGeneral && Op::kHasMasks;
      case kTarget: return Op::kHasTarget;
      case kUpstream: return Op::kHasUpstream;
      case kSecondUpstream:
      case kSecondResult: return Op::kResults == 2;
      case kResult: return Op::kResults >= 1;
      default: return true;
    }
  }

  // Whether a launch that reads places has this input.
  __device__ __forceinline__ static bool reads(const plan::TilePlan& plan, Slot slot) {
    return may_have(slot) && (!kGeneral || (slot == kScores && Op::kPeaks > 0) || plan.has(slot));
  }

  template <class Visitor>
  __device__ __forceinline__ static void visit_storage(DType dtype, Visitor&& visitor) {
    if constexpr (kGeneral) {
      visit_floating(dtype, visitor);
    } else {
      visitor(Storage{});
    }
  }
};

// The bits of a mask element that are zero only if the element is: all but a float's sign.
template <class Word>
__device__ __forceinline__ Word value_bits(DType dtype) {
  return sizeof(Word) > 1 && is_floating(dtype) ? static_cast<Word>(~Word{0}) >> 1 : static_cast<Word>(~Word{0});
}

// Loads and scores N places. `fetch(Stored{}, slot, keep)` calls `keep(i, value)` with each one's element of an
// operand.
template <class Variant, int N, class Fetch, class T = typename Variant::T>
__device__ __forceinline__ void load_places(ops::Place<T> (&places)[N], const plan::TilePlan& plan, bool caps,
                                            const ops::Scaling<T>& scaling, const ops::Constants<T>& constants,
                                            Fetch&& fetch) {
  const auto load = [&](Slot slot, auto&& keep) {
    Variant::visit_storage(plan.dtypes[slot], [&](auto stored) {
      fetch(stored, slot, [&](int i, auto value) { keep(places[i], convert<T>(value)); });
    });
  };
  if (Variant::reads(plan, kScores)) load(kScores, [](auto& place, T value) { place.key = value; });
  if (Variant::reads(plan, kFirst)) load(kFirst, [](auto& place, T value) { place.first = value; });
  if (Variant::reads(plan, kSecond)) load(kSecond, [](auto& place, T value) { place.second = value; });
  if (Variant::kGeneral && Variant::may_have(kScores) && caps) {
#pragma unroll
    for (auto& place : places) ops::cap(place, constants);
  }
  if (Variant::reads(plan, kBias)) {
    load(kBias, [&](auto& place, T bias) { ops::score_with_bias(place, scaling, bias); });
  } else {
#pragma unroll
    for (auto& place : places) ops::score<typename Variant::Op>(place, scaling);
  }
  if (Variant::reads(plan, kMask)) {
    visit_word(plan.staging[kMask].element_bytes, [&]<class Word>(Word) {
      const Word bits = value_bits<Word>(plan.dtypes[kMask]);
      fetch(Word{}, kMask, [&](int i, Word word) { ops::hide(places[i], (word & bits) == 0); });
    });
  }
}

// Raises the state's peaks to cover the places, and adds them. Their own sum comes first, to keep the running one
// short.
template <class Op, class T, int N>
__device__ __forceinline__ void fold_places(ops::State<Op, T>& state, ops::Place<T> (&places)[N],
                                            const ops::Scaling<T>& scaling, const ops::Constants<T>& constants) {
  if constexpr (Op::kPeaks > 0) {
    T peaks[Op::kPeaks];
    for (int p = 0; p < Op::kPeaks; ++p) {
      peaks[p] = state.peaks()[p];
#pragma unroll
      for (const auto& place : places) peaks[p] = ops::max(peaks[p], ops::key_of(place, p));
      peaks[p] = ops::finite_peak(peaks[p]);
    }
    ops::raise_peaks(state, peaks, scaling);
  }
  T sums[Op::kSums];
  for (T& sum : sums) sum = T(-0.0);  // the one zero that the compiler may leave out of an addition
#pragma unroll
  for (auto& place : places) {
    ops::weigh(place, state, scaling);
    Op::fold(sums, place, constants);
  }
  for (int i = 0; i < Op::kSums; ++i) state.sums()[i] += sums[i];
}

}  // namespace sumexp::gpu
