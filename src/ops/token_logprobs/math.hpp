#pragma once

#include "ops/cross_entropy/target_gradient.hpp"
#include "rows/total.hpp"

namespace sumexp::ops {

// The target's log-probability and the row's entropy. Emits the gradient through both. Its state starts with
// CrossEntropy's. The gradient of a temperature also needs the scores' variance, which would slow other calls by 16%.
template <bool kWithVariance>
struct EntropyOp : RowOpDefaults {
  static constexpr int kMoment = kPickedSum + 1;     // the sum of weight * gap
  static constexpr int kSecondMoment = kMoment + 1;  // of weight * gap^2
  static constexpr int kSums = (kWithVariance ? kSecondMoment : kMoment) + 1;
  static constexpr int kResults = 2;
  static constexpr bool kHasTarget = true;
  static constexpr bool kPicks = true;

  template <class V>
  struct Row {
    V results[kResults];
    V weight_factor;
    V moment_factor;
    TargetGradient<V> target;
  };

  // So that a zero weight times the gap is 0.
  template <class V>
  SUMEXP_INLINE static V finite(V gap) {
    return max(gap, constant<V>(-kHighest<V>));
  }

  template <class V>
  SUMEXP_INLINE static void fold(V* sums, const Place<V>& place, const Constants<V>& /*constants*/) {
    SplitTotal::fold(sums, place);
    const V gap = finite(place.gap[0]);
    sums[kMoment] = fma(place.weight[0], gap, sums[kMoment]);
    if constexpr (kWithVariance) sums[kSecondMoment] = fma(place.weight[0] * gap, gap, sums[kSecondMoment]);
  }

  template <class V>
  SUMEXP_INLINE static void rebase(V* sums, const Drop<V>* drops) {
    const Drop<V>& drop = drops[0];
    const V gap = finite(drop.gap);
    const V shrunk = sums[kMoment] * drop.weight;
    sums[kMoment] = fma(SplitTotal::total(sums), drop.weight * gap, shrunk);
    if constexpr (kWithVariance)
      sums[kSecondMoment] = fma(sums[kMoment] + shrunk, gap, sums[kSecondMoment] * drop.weight);
    SplitTotal::rebase(sums, drop);
  }

  template <class V>
  SUMEXP_INLINE static Row<V> finish(const State<EntropyOp, V>& state, const RowInputs<V>& inputs,
                                     const Constants<V>& constants) {
    const V scale = inputs.scaling.scale;
    const auto [inverse, log_total, logsumexp, no_sink] = normalizer_of(state, inputs, constants);
    const V mean_gap = state.sums()[kMoment] * inverse * scale;
    const V gap = picked_gap(state, inputs.scaling);
    const V factor = inverse * inputs.scaling.slope();
    const V at_target =
        times_or_zero(inputs.upstream, select(inverse == constant<V>(0), inverse, inputs.scaling.slope()));
    const V through_mean = times_or_zero(inputs.second_upstream, mean_gap);
    const V at_peak = through_mean + times_or_zero(inputs.upstream, SplitTotal::others(state.sums()));
    return {{fma(gap, scale, -log_total), log_total - mean_gap},
            times_or_zero(through_mean - inputs.upstream, factor),
            times_or_zero(inputs.second_upstream, -scale * factor),
            {gap, at_target, times_or_zero(at_peak, factor)}};
  }

  template <class V>
  SUMEXP_INLINE static V emit(const Row<V>& row, const Place<V>& place, const Constants<V>& /*constants*/) {
    const V spread = times_or_zero(row.moment_factor, place.weight[0] * finite(place.gap[0])) +
                     times_or_zero(row.weight_factor, place.weight[0]);
    return row.target.join(spread, place) * place.cap_slope;
  }
};

using TokenEntropy = EntropyOp<false>;
using TokenMoments = EntropyOp<true>;

}  // namespace sumexp::ops
