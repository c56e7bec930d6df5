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

  template <class V>
  SUMEXP_INLINE static V log(const V* sums) {
    return log1p(others(sums));
  }

  // What turns gaps into log-probabilities.
  template <class V>
  SUMEXP_INLINE static V normalizing_log(const V* sums, const Constants<V>& constants) {
    return select(total(sums) == constant<V>(0), constants.empty_value, finite_or_nan(log(sums)));
  }
};

// The base of operations whose first sums are a SplitTotal.
struct LogTotalOp : RowOpDefaults {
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
