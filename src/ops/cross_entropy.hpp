#pragma once

#include "ops/total.hpp"

// Both operations emit the gradient.
namespace sumexp::ops {

struct CrossEntropyOp : LogTotalOp {
  static constexpr int kResults = 1;
  static constexpr bool kHasTarget = true;

  template <class V>
  struct Row {
    V results[kResults];
    V weight_factor;
    V target_factor;
  };

  // The targets add up to `mass`, and `cross` is their product with the gaps.
  template <class Op, class V>
  SUMEXP_INLINE static Row<V> finish_with(V mass, V cross, const State<Op, V>& state, const RowInputs<V>& inputs,
                                          const Constants<V>& constants) {
    const V log_total = SplitTotal::normalizing_log(state.sums(), constants);
    const V logsumexp = fma(state.peaks()[0], inputs.scaling.scale, log_total);
    const V z_term = times_or_zero(constants.z_loss, logsumexp);
    const V loss = fma(-cross, inputs.scaling.scale, mass * log_total) + times_or_zero(z_term, logsumexp);
    const V factor = inputs.upstream * inputs.scaling.slope() * constants.result_sign;
    const V inverse = inverse_total(SplitTotal::total(state.sums()), constants);
    return {{loss * constants.result_sign}, (mass + z_term + z_term) * inverse * factor, factor};
  }
};

// One class a row, without smoothing.
struct CrossEntropy : CrossEntropyOp {
  static constexpr int kSums = SplitTotal::kSums + 1;
  static constexpr bool kPicks = true;

  template <class V>
  SUMEXP_INLINE static Row<V> finish(const State<CrossEntropy, V>& state, const RowInputs<V>& inputs,
                                     const Constants<V>& constants) {
    const V cross = times_or_zero(inputs.target_weight, state.sums()[kSums - 1] - state.peaks()[0]);
    Row<V> row = finish_with(inputs.target_weight, cross, state, inputs, constants);
    row.target_factor = row.target_factor * inputs.target_weight;
    return row;
  }

  template <class V>
  SUMEXP_INLINE static V emit(const Row<V>& row, const Place<V>& place, const Constants<V>& /*constants*/) {
    const V spread = place.weight[0] * row.weight_factor;
    return select(place.is_target, spread - row.target_factor, spread) * place.cap_slope;
  }
};

// Targets spread over the classes, by label smoothing or by probabilities in kFirst. kSecond has class weights.
struct SoftCrossEntropy : CrossEntropyOp {
  static constexpr int kMass = SplitTotal::kSums;
  static constexpr int kCross = kMass + 1;
  static constexpr int kSums = kCross + 1;
  static constexpr int kOperands = 2;

  template <class V>
  SUMEXP_INLINE static V target_of(const Place<V>& place, const Constants<V>& constants) {
    const V given = select(place.is_target, constant<V>(1), place.first);
    return fma(given, constants.target_share, constants.smoothing_share) * place.second;
  }

  template <class V>
  SUMEXP_INLINE static void fold(V* sums, const Place<V>& place, const Constants<V>& constants) {
    SplitTotal::fold(sums, place);
    const V target = select(place.hidden, constant<V>(0), target_of(place, constants));
    sums[kMass] = sums[kMass] + target;
    sums[kCross] = sums[kCross] + times_or_zero(target, place.gap[0]);
  }

  template <class V>
  SUMEXP_INLINE static void rebase(V* sums, const Drop<V>* drops) {
    SplitTotal::rebase(sums, drops[0]);
    sums[kCross] = sums[kCross] + times_or_zero(sums[kMass], drops[0].gap);
  }

  template <class V>
  SUMEXP_INLINE static Row<V> finish(const State<SoftCrossEntropy, V>& state, const RowInputs<V>& inputs,
                                     const Constants<V>& constants) {
    return finish_with(state.sums()[kMass], state.sums()[kCross], state, inputs, constants);
  }

  template <class V>
  SUMEXP_INLINE static V emit(const Row<V>& row, const Place<V>& place, const Constants<V>& constants) {
    return fma(place.weight[0], row.weight_factor, -target_of(place, constants) * row.target_factor) * place.cap_slope;
  }
};

}  // namespace sumexp::ops
