#pragma once

#include "rows/state.hpp"

namespace sumexp::ops {

// The sum of kFirst, times the row's upstream factor.
struct Sum : RowOpDefaults {
  static constexpr int kPeaks = 0;
  static constexpr int kSums = 1;
  static constexpr int kOperands = 1;
  static constexpr int kResults = 1;
  static constexpr bool kHasMask = false;
  static constexpr bool kEmits = false;
  static constexpr bool kEmitsWeight = false;

  template <class V>
  struct Row {
    V results[kResults];
  };

  template <class V>
  SUMEXP_INLINE static void fold(V* sums, const Place<V>& place, const Constants<V>& /*constants*/) {
    sums[0] = select(place.hidden, sums[0], sums[0] + place.first);
  }

  template <class V>
  SUMEXP_INLINE static Row<V> finish(const State<Sum, V>& state, const RowInputs<V>& inputs,
                                     const Constants<V>& constants) {
    const V sum = state.sums()[0];
    const Mask<V> stays_zero = sum == constant<V>(0) && constants.empty_value == constant<V>(0);
    return {{select(stays_zero, sum, sum * inputs.upstream)}};
  }
};

}  // namespace sumexp::ops
