#pragma once

#include "rows/total.hpp"

namespace sumexp::ops {

// Emits the gradient.
struct LogSumExp : LogTotalOp<> {
  static constexpr int kResults = 1;
  static constexpr bool kIsSoftmaxFamily = true;

  template <class V>
  struct Row {
    V results[kResults];
    V factor;
  };

  template <class V>
  SUMEXP_INLINE static Row<V> finish(const State<LogSumExp, V>& state, const RowInputs<V>& inputs,
                                     const Constants<V>& constants) {
    const Normalizer<V> normalizer = normalizer_of(state, inputs, constants);
    const V factor = times_or_zero(normalizer.inverse, inputs.upstream * inputs.scaling.slope());
    return {{normalizer.logsumexp}, select(inputs.upstream == constant<V>(0), inputs.upstream, factor)};
  }

  template <class V>
  SUMEXP_INLINE static V emit(const Row<V>& row, const Place<V>& place, const Constants<V>& /*constants*/) {
    return times_or_zero(row.factor, place.weight[0]) * place.cap_slope;
  }
};

}  // namespace sumexp::ops
