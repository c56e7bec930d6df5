#pragma once

#include "scores/place.hpp"

// A row operation folds any part of a row into a State, and states merge. It is a struct with:
//
//   kPeaks, kSums     the size of its state
//   fold(sums, place, constants)               adds a weighed place to the sums
//   rebase(sums, drops)                        restates the sums under higher peaks; with two peaks it gets the old
//                                              ones as a place that is weighed under the new
//   finish(state, inputs, constants) -> Row    Row::results[kResults] go to kResult and kSecondResult
//   emit(row, place, constants) -> V           the value for kOut
//
// An operation that needs whole rows' totals before it can fold names a `Prior`, whose states it finds in kPrior. It
// has:
//
//   kGiven                                     values that follow its peaks, and like them never change
//   start(prior, constants) -> State           the peaks and those values, with empty sums
//   reweigh(place, given)                      completes a weighed place
//
// An operation whose fold is costly may have a cheaper one that mostly suffices. A kernel is free to try it first:
//
//   kRoughSums                                 how many of the sums, from the first on, it keeps
//   fold_roughly(sums, place)
//   complete(sums, scaling) -> Mask            fills in the others, and says whether they are accurate enough
//
// An operation that emits a gradient gives zeros where the upstream gradient is zero, whatever the row holds.
//
// A kernel may take a whole row's peaks and then fold, or raise them as it goes. To stay accurate it folds at most
// a few dozen places into one running sum, and adds such sums pairwise.
namespace sumexp::ops {

// The traits that an operation has unless it says otherwise.
struct RowOpDefaults {
  static constexpr int kPeaks = 1;
  static constexpr int kGiven = 0;
  static constexpr int kRoughSums = 0;
  static constexpr int kResults = 0;

  static constexpr int kOperands = 0;              // 1 if it reads kFirst, 2 if kSecond too
  static constexpr bool kHasTarget = false;        // reads Place::is_target
  static constexpr bool kSkipsRows = false;        // may come with kTarget only for rows to ignore, which are not read
  static constexpr bool kPicks = false;            // the kernel calls `pick` once, and `fold` does not read is_target
  static constexpr bool kHasMask = true;           // may come with kMask
  static constexpr bool kIsSoftmaxFamily = false;  // may come with kBias, kSink, kLengths or kQuery
  static constexpr bool kHasUpstream = true;       // may come with kUpstream, kSecondUpstream or a divisor
  static constexpr bool kEmits = true;
  static constexpr bool kHasTwoGradients = false;  // `emit` chooses by Constants::gradient_of_first
  static constexpr bool kEmitsWeight = true;  // `emit` reads Place::weight, which may be worth keeping from the fold
  static constexpr double kHiddenValue = 0;   // what a hidden place emits
};

// Softmax, log_softmax and their gradients. Their one result is optional, and serves the gradient of a sink.
struct EmittingOp : RowOpDefaults {
  static constexpr int kResults = 1;
  static constexpr bool kIsSoftmaxFamily = true;
  static constexpr bool kHasUpstream = false;
};

// Peaks stay finite, so that no gap is inf - inf: a row of -inf sums to 0, and one with +inf to +inf.
template <class Op, class V>
struct State {
  static constexpr int kLevels = Op::kPeaks + Op::kGiven;  // fields that merge by their maximum
  static constexpr int kFields = kLevels + Op::kSums;
  V fields[kFields];

  SUMEXP_INLINE static State empty() {
    State state;
    for (int i = 0; i < kFields; ++i) state.fields[i] = constant<V>(i < kLevels ? -kHighest<V> : 0);
    return state;
  }

  SUMEXP_INLINE V* peaks() { return fields; }
  SUMEXP_INLINE V* sums() { return fields + kLevels; }
  [[nodiscard]] SUMEXP_INLINE const V* peaks() const { return fields; }
  [[nodiscard]] SUMEXP_INLINE const V* sums() const { return fields + kLevels; }
  [[nodiscard]] SUMEXP_INLINE const V* given() const { return fields + Op::kPeaks; }
};

// How far an old peak lies below its successor.
template <class V>
struct Drop {
  V gap;     // in keys; zero or negative
  V weight;  // by which every earlier weight shrinks
};

// The peak of keys whose maximum is `highest`.
template <class V>
SUMEXP_INLINE V finite_peak(V highest) {
  return min(highest, constant<V>(kHighest<V>));
}

// What rounding takes from a - b, by Knuth's two-sum.
template <class V>
SUMEXP_INLINE V lost_in_difference(V a, V b) {
  const V rounded = a - b;
  const V taken = a - rounded;
  return (a - (rounded + taken)) + (taken - b);
}

// Place::lead. Nearly equal rows of scores differ by less than their gaps are rounded.
template <class V>
SUMEXP_INLINE V lead_of(const Place<V>& place, const V* peaks) {
  const V rough = place.gap[0] - place.gap[1];
  if (place.has_exact_gaps) return rough;
  const V lost = lost_in_difference(place.key, place.first) - lost_in_difference(peaks[0], peaks[1]);
  const V fine = ((place.key - place.first) - (peaks[0] - peaks[1])) + lost;
  return select(abs(fine) < constant<V>(kInfinity), fine, rough);
}

template <class Op, class V>
SUMEXP_INLINE void weigh(Place<V>& place, const State<Op, V>& state, const Scaling<V>& scaling) {
  for (int i = 0; i < Op::kPeaks; ++i) {
    place.gap[i] = key_of(place, i) - state.peaks()[i];
    place.weight[i] = exp2(place.gap[i] * scaling.scale_log2);
  }
  if constexpr (Op::kPeaks == 2) {
    place.lead = lead_of(place, state.peaks());
    place.scale = scaling.scale;
  }
  if constexpr (Op::kGiven > 0) Op::reweigh(place, state.given());
}

// `peaks` are finite, and no lower than the state's. Any given values follow them.
template <class Op, class V>
SUMEXP_INLINE void raise_peaks(State<Op, V>& state, const V* peaks, const Scaling<V>& scaling,
                               bool has_exact_gaps = false) {
  if constexpr (Op::kGiven > 0) {
    for (int i = 0; i < State<Op, V>::kLevels; ++i) state.fields[i] = peaks[i];  // only an empty state's differ
  } else if constexpr (Op::kPeaks == 2) {
    Place<V> old{.key = state.peaks()[0], .first = state.peaks()[1], .has_exact_gaps = has_exact_gaps};
    for (int i = 0; i < Op::kPeaks; ++i) state.peaks()[i] = peaks[i];
    weigh(old, state, scaling);
    Op::rebase(state.sums(), old);
  } else if constexpr (Op::kPeaks == 1) {
    const V gap = state.peaks()[0] - peaks[0];
    const Drop<V> drop{gap, exp2(gap * scaling.scale_log2)};
    state.peaks()[0] = peaks[0];
    Op::rebase(state.sums(), &drop);
  }
}

// Joins lanes, blocks, threads and ranks.
template <class Op, class V>
SUMEXP_INLINE void merge(State<Op, V>& state, State<Op, V> other, const Scaling<V>& scaling) {
  State<Op, V> highest = state;
  for (int i = 0; i < State<Op, V>::kLevels; ++i) highest.fields[i] = max(state.fields[i], other.fields[i]);
  raise_peaks(state, highest.peaks(), scaling);
  raise_peaks(other, highest.peaks(), scaling);
  for (int i = 0; i < Op::kSums; ++i) state.sums()[i] = state.sums()[i] + other.sums()[i];
}

// The sum that keeps the target's key, right after the total's two. States of parts without the target hold 0 there.
inline constexpr int kPickedSum = 2;

template <class Op, class V>
SUMEXP_INLINE void pick(State<Op, V>& state, V key) {
  state.sums()[kPickedSum] = key;
}

// How far the picked key lies below the peak. A bad target makes it NaN, even where every place is hidden.
template <class Op, class V>
SUMEXP_INLINE V picked_gap(const State<Op, V>& state, const Scaling<V>& scaling) {
  return fma(scaling.gain, constant<V>(0), state.sums()[kPickedSum] - state.peaks()[0]);
}

template <class Op, class Row, class V>
SUMEXP_INLINE V emit_or_hide(const Row& row, const Place<V>& place, const Constants<V>& constants) {
  return select(place.hidden, constant<V>(Op::kHiddenValue), Op::emit(row, place, constants));
}

}  // namespace sumexp::ops
