#pragma once

#include "scores/row_inputs.hpp"

namespace sumexp::ops {

// One place of a row. A strategy loads the operands, then applies cap, score, hide and weigh in that order,
// each only if the problem calls for it.
template <class V>
struct Place {
  V key = constant<V>(0);  // kScores
  V first = constant<V>(0);
  V second = constant<V>(1);
  V cap_slope = constant<V>(1);
  Mask<V> hidden = constant<V>(1) < constant<V>(0);
  Mask<V> is_target = hidden;

  // For each of the operation's peaks: the key less the peak, and exp of the score less the peak's.
  V gap[2] = {key, key};
  V weight[2] = {key, key};
};

// Infinities bypass the cap, so that a banned token stays banned. So does NaN, which keeps the slope finite.
template <class V>
SUMEXP_INLINE void cap(Place<V>& place, const Constants<V>& constants) {
  const V squashed = tanh(place.key * constants.inverse_softcap);
  const Mask<V> bypasses = !(abs(place.key) < constant<V>(kInfinity));
  place.cap_slope = select(bypasses, constant<V>(1), fma(-squashed, squashed, constant<V>(1)));
  place.key = select(bypasses, place.key, squashed * constants.softcap);
}

// For a problem without a bias. An operation with two peaks has a second row of scores in kFirst.
template <class Op, class V>
SUMEXP_INLINE void score(Place<V>& place, const Scaling<V>& scaling) {
  place.key = place.key * scaling.gain;
  if constexpr (Op::kPeaks == 2) place.first = place.first * scaling.gain;
}

template <class V>
SUMEXP_INLINE void hide(Place<V>& place, Mask<V> hidden) {
  place.hidden = place.hidden || hidden;
  place.key = select(hidden, constant<V>(-kInfinity), place.key);
}

// Replaces `score` for a problem with a bias.
template <class V>
SUMEXP_INLINE void score_with_bias(Place<V>& place, const Scaling<V>& scaling, V bias) {
  place.key = fma(place.key, scaling.gain, bias);
  hide(place, bias == constant<V>(-kInfinity));
}

template <class V>
SUMEXP_INLINE V key_of(const Place<V>& place, int peak) {
  return peak == 0 ? place.key : place.first;
}

}  // namespace sumexp::ops
