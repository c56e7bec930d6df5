#pragma once

#include "scores/row_inputs.hpp"

namespace sumexp::ops {

// One place of a row. A kernel loads its operands, scores it and weighs it.
template <class V>
struct Place {
  V key = constant<V>(0);  // kScores
  V first = constant<V>(0);
  V second = constant<V>(1);
  V cap_slope = constant<V>(1);  // in the input that gets the gradient
  Mask<V> hidden = constant<V>(1) < constant<V>(0);
  Mask<V> is_target = hidden;

  // For each of the operation's peaks: the key less the peak, and exp of the score less the peak's.
  V gap[2] = {key, key};
  V weight[2] = {key, key};

  // With two peaks: gap[0] - gap[1], without the gaps' own rounding, and the row's scale.
  V lead = key;
  V scale = key;
  // What a kernel may know when it is compiled, which saves it instructions.
  bool has_exact_gaps = false;  // the keys are halves, whose gaps have no rounding to speak of
  bool emits_half = false;
};

// Returns the slope. Infinities bypass the cap, so that a banned token stays banned. So does NaN, which keeps the slope
// finite.
template <class V>
SUMEXP_INLINE V cap(V& x, const Constants<V>& constants, int side = 0) {
  const V squashed = tanh(x * constants.caps[side].inverse);
  const Mask<V> bypasses = !(abs(x) < constant<V>(kInfinity));
  x = select(bypasses, x, squashed * constants.caps[side].limit);
  return select(bypasses, constant<V>(1), fma(-squashed, squashed, constant<V>(1)));
}

// Here and below, an operation with two peaks has a second row of scores in kFirst, with a cap of its own.
template <int kPeaks = 1, class V>
SUMEXP_INLINE void apply_gain(Place<V>& place, const Scaling<V>& scaling) {
  place.key = place.key * scaling.gain;
  if constexpr (kPeaks == 2) place.first = place.first * scaling.gain;
}

template <int kPeaks = 1, class V>
SUMEXP_INLINE void hide(Place<V>& place, Mask<V> hidden) {
  place.hidden = place.hidden || hidden;
  place.key = select(hidden, constant<V>(-kInfinity), place.key);
  if constexpr (kPeaks == 2) place.first = select(hidden, constant<V>(-kInfinity), place.first);
}

// Which steps `score` takes. A kernel that knows them when it is compiled has no code for the others.
struct ScoreSteps {
  bool transform;  // RowSettings::transforms_x
  bool bias;
  bool mask;
};

// Turns loaded places into keys, for every operation and back end: cap, temperature, bias, then mask.
// `read(SlotTag<slot>{}, take)` calls `take(place, value)` for each place, with its bias or whether the mask hides it.
template <int kPeaks, class V, int N, class Read>
SUMEXP_INLINE void score(Place<V> (&places)[N], ScoreSteps steps, const Scaling<V>& scaling,
                         const Constants<V>& constants, Read&& read) {
  if constexpr (kPeaks == 2) {
    SUMEXP_UNROLL
    for (int side = 0; side < 2; ++side) {
      if (!steps.transform || all_lanes(constants.caps[side].inverse == constant<V>(0))) continue;
      SUMEXP_UNROLL
      for (Place<V>& place : places) {
        const V slope = cap(side == 0 ? place.key : place.first, constants, side);
        place.cap_slope = select(constants.gradient_of_first == constant<V>(side), slope, place.cap_slope);
      }
    }
  } else if (steps.transform) {
    SUMEXP_UNROLL
    for (Place<V>& place : places) place.cap_slope = cap(place.key, constants);
  }
  if (steps.bias) {
    read(SlotTag<kBias>{}, [&](Place<V>& place, V bias) SUMEXP_INLINE_LAMBDA {
      place.key = fma(place.key, scaling.gain, bias);
      hide(place, bias == constant<V>(-kInfinity));
    });
  } else {
    SUMEXP_UNROLL
    for (Place<V>& place : places) apply_gain<kPeaks>(place, scaling);
  }
  if (steps.mask)
    read(SlotTag<kMask>{}, [](Place<V>& place, Mask<V> hidden) SUMEXP_INLINE_LAMBDA { hide<kPeaks>(place, hidden); });
}

template <class V>
SUMEXP_INLINE V key_of(const Place<V>& place, int peak) {
  return peak == 0 ? place.key : place.first;
}

}  // namespace sumexp::ops
