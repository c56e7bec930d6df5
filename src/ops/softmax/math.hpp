#pragma once

#include "rows/total.hpp"

namespace sumexp::ops {

struct Softmax : RowOpDefaults {
  static constexpr int kSums = 1;
  static constexpr bool kHasMasks = true;
  static constexpr bool kHasUpstream = false;

  template <class V>
  struct Row {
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
  SUMEXP_INLINE static Row<V> finish(const State<Softmax, V>& state, const RowInputs<V>& /*inputs*/,
                                     const Constants<V>& constants) {
    return {inverse_total(state.sums()[0], constants)};
  }

  template <class V>
  SUMEXP_INLINE static V emit(const Row<V>& row, const Place<V>& place, const Constants<V>& /*constants*/) {
    return place.weight[0] * row.inverse_total;
  }
};

struct LogSoftmax : LogTotalOp {
  static constexpr bool kHasMasks = true;
  static constexpr bool kHasUpstream = false;
  static constexpr bool kEmitsWeight = false;
  static constexpr double kHiddenValue = -kInfinity;

  template <class V>
  struct Row {
    V scale;
    V log_total;
  };

  template <class V>
  SUMEXP_INLINE static Row<V> finish(const State<LogSoftmax, V>& state, const RowInputs<V>& inputs,
                                     const Constants<V>& constants) {
    return {inputs.scaling.scale, SplitTotal::normalizing_log(state.sums(), constants)};
  }

  template <class V>
  SUMEXP_INLINE static V emit(const Row<V>& row, const Place<V>& place, const Constants<V>& /*constants*/) {
    return fma(place.gap[0], row.scale, -row.log_total);
  }
};

}  // namespace sumexp::ops
