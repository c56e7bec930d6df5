#pragma once

#include "rows/state.hpp"

namespace sumexp::ops {

// The total of a row's weights, or NaN if the row has +inf, so that no part of such a row looks finite.
template <class V>
SUMEXP_INLINE V finite_or_nan(V total) {
  return fma(total, constant<V>(0), total);
}

// What turns weights into probabilities.
template <class V>
SUMEXP_INLINE V inverse_total(V total, const Constants<V>& constants) {
  return select(total == constant<V>(0), constants.empty_value, reciprocal(finite_or_nan(total)));
}

// The total of the weights in two sums: the places at the peak, which weigh exactly 1, and the rest. Its logarithm
// then keeps its relative accuracy when one place dominates.
struct SplitTotal {
  static constexpr int kSums = 2;

  template <class V>
  SUMEXP_INLINE static void fold(V* sums, const Place<V>& place, int peak = 0) {
    const Mask<V> at_peak = place.gap[peak] == constant<V>(0);
    sums[0] = select(at_peak, sums[0] + place.weight[peak], sums[0]);
    sums[1] = select(at_peak, sums[1], sums[1] + place.weight[peak]);
  }

  template <class V>
  SUMEXP_INLINE static void rebase(V* sums, const Drop<V>& drop) {
    const Mask<V> stays = drop.gap == constant<V>(0);
    sums[1] = select(stays, sums[1], (sums[0] + sums[1]) * drop.weight);
    sums[0] = select(stays, sums[0], constant<V>(0));
  }

  template <class V>
  SUMEXP_INLINE static V total(const V* sums) {
    return sums[0] + sums[1];
  }

  // The total without one place at the peak. It gives that place's 1 - probability with no cancellation.
  template <class V>
  SUMEXP_INLINE static V others(const V* sums) {
    return (sums[0] - constant<V>(1)) + sums[1];
  }
};

// What operations need of a row's total, once any sink has joined it. They pay only for the fields they
// use.
template <class V>
struct Normalizer {
  V inverse;  // turns weights into probabilities
  V log;      // turns gaps into log-probabilities
  V logsumexp;
  V sink_probability;
};

// `total` is that of the weights under `peak`, and `others` the same without one place at the peak. The peak stays
// where it is, so that weights from the fold still hold. A sink of -inf gives the same bits on either path.
template <class V>
SUMEXP_INLINE Normalizer<V> normalizer_with_sink(V peak, V total, V others, const RowInputs<V>& inputs,
                                                 const Constants<V>& constants) {
  const V zero = constant<V>(0);
  const V one = constant<V>(1);
  const V infinity = constant<V>(kInfinity);
  const auto from = [&](V sum, V log) SUMEXP_INLINE_LAMBDA {
    return Normalizer<V>{inverse_total(sum, constants), select(sum == zero, constants.empty_value, finite_or_nan(log)),
                         fma(peak, inputs.scaling.scale, log), zero};
  };
  if (all_lanes(inputs.sink == -infinity)) return from(total, log1p(others));

  // Whichever of the sink and the peak is higher weighs 1, so that nothing overflows.
  const V finite_lead = select(total == zero, infinity, fma(-peak, inputs.scaling.scale, inputs.sink));
  const V lead = select(abs(inputs.sink) < infinity, finite_lead, inputs.sink);
  const Mask<V> leads = lead > zero && total < infinity;
  const V lower = exp2(-abs(lead) * constant<V>(kLog2E));
  const V log = log1p(select(leads, total * lower, others + lower));
  const Normalizer<V> joined = from(select(leads, fma(total, lower, one), total + lower), log);

  return {select(leads, joined.inverse * lower, joined.inverse), select(leads, joined.log + lead, joined.log),
          select(leads, inputs.sink + log, joined.logsumexp),
          select(inputs.sink == -infinity, zero, select(leads, one, lower) * joined.inverse)};
}

// For a state whose first sums are a SplitTotal.
template <class Op, class V>
SUMEXP_INLINE Normalizer<V> normalizer_of(const State<Op, V>& state, RowInputs<V> inputs,
                                          const Constants<V>& constants) {
  if constexpr (!Op::kIsSoftmaxFamily) inputs.sink = constant<V>(-kInfinity);
  return normalizer_with_sink(state.peaks()[0], SplitTotal::total(state.sums()), SplitTotal::others(state.sums()),
                              inputs, constants);
}

// The base of operations whose first sums are a SplitTotal.
template <class Base = RowOpDefaults>
struct LogTotalOp : Base {
  static constexpr int kSums = SplitTotal::kSums;

  template <class V>
  SUMEXP_INLINE static void fold(V* sums, const Place<V>& place, const Constants<V>& /*constants*/) {
    SplitTotal::fold(sums, place);
  }

  template <class V>
  SUMEXP_INLINE static void rebase(V* sums, const Drop<V>* drops) {
    SplitTotal::rebase(sums, drops[0]);
  }
};

}  // namespace sumexp::ops
