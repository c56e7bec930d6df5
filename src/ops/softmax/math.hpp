#pragma once

#include "rows/total.hpp"

namespace sumexp::ops {

// The result of both is the sink's probability.
struct Softmax : EmittingOp {
  static constexpr int kSums = 1;

  template <class V>
  struct Row {
    V results[kResults];
    V inverse_total;
  };

  template <class V>
  SUMEXP_INLINE static void fold(V* sums, const Place<V>& place, const Constants<V>& /*constants*/) {
    sums[0] = sums[0] + place.weight[0];
  }

  template <class V>
  SUMEXP_INLINE static void rebase(V* sums, const Drop<V>* drops) {
    sums[0] = sums[0] * drops[0].weight;
  }

  template <class V>
  SUMEXP_INLINE static Row<V> finish(const State<Softmax, V>& state, const RowInputs<V>& inputs,
                                     const Constants<V>& constants) {
    const V total = state.sums()[0];
    const Normalizer<V> normalizer =
        normalizer_with_sink(state.peaks()[0], total, total - constant<V>(1), inputs, constants);
    return {{normalizer.sink_probability}, normalizer.inverse};
  }

  template <class V>
  SUMEXP_INLINE static V emit(const Row<V>& row, const Place<V>& place, const Constants<V>& /*constants*/) {
    return place.weight[0] * row.inverse_total;
  }
};

struct LogSoftmax : LogTotalOp<EmittingOp> {
  static constexpr bool kEmitsWeight = false;
  static constexpr double kHiddenValue = -kInfinity;

  template <class V>
  struct Row {
    V results[kResults];
    V scale;
    V log_total;
  };

  template <class V>
  SUMEXP_INLINE static Row<V> finish(const State<LogSoftmax, V>& state, const RowInputs<V>& inputs,
                                     const Constants<V>& constants) {
    const Normalizer<V> normalizer = normalizer_of(state, inputs, constants);
    return {{normalizer.sink_probability}, inputs.scaling.scale, normalizer.log};
  }

  template <class V>
  SUMEXP_INLINE static V emit(const Row<V>& row, const Place<V>& place, const Constants<V>& /*constants*/) {
    return fma(place.gap[0], row.scale, -row.log_total);
  }
};

}  // namespace sumexp::ops
