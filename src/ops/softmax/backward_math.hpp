#pragma once

#include "rows/state.hpp"

// kFirst is the forward result and kSecond its gradient. kScores comes only with a cap, for the cap's slope.
// The result is the sum that the formula subtracts, from which a sink's gradient follows.
namespace sumexp::ops {

struct BackwardOp : EmittingOp {
  static constexpr int kPeaks = 0;
  static constexpr int kOperands = 2;

  static constexpr bool kEmitsWeight = false;

  template <class V>
  struct Row {
    V results[kResults];
    V slope;
  };
};

struct SoftmaxBackward : BackwardOp {
  static constexpr int kSums = 1;

  template <class V>
  SUMEXP_INLINE static void fold(V* sums, const Place<V>& place, const Constants<V>& /*constants*/) {
    sums[0] = select(place.hidden || place.second == constant<V>(0), sums[0], fma(place.first, place.second, sums[0]));
  }

  template <class V>
  SUMEXP_INLINE static Row<V> finish(const State<SoftmaxBackward, V>& state, const RowInputs<V>& inputs,
                                     const Constants<V>& /*constants*/) {
    return {{state.sums()[0]}, inputs.scaling.slope()};
  }

  template <class V>
  SUMEXP_INLINE static V emit(const Row<V>& row, const Place<V>& place, const Constants<V>& /*constants*/) {
    const V centred = place.second - row.results[0];
    return select(centred == constant<V>(0), centred, place.first * centred * row.slope * place.cap_slope);
  }
};

// The second sum is zero only for a row with no place above -inf, which has no gradient.
struct LogSoftmaxBackward : BackwardOp {
  static constexpr int kSums = 2;

  template <class V>
  SUMEXP_INLINE static void fold(V* sums, const Place<V>& place, const Constants<V>& /*constants*/) {
    sums[0] = select(place.hidden, sums[0], sums[0] + place.second);
    sums[1] = select(place.hidden || place.first == constant<V>(-kInfinity), sums[1], constant<V>(1));
  }

  template <class V>
  SUMEXP_INLINE static Row<V> finish(const State<LogSoftmaxBackward, V>& state, const RowInputs<V>& inputs,
                                     const Constants<V>& /*constants*/) {
    return {{state.sums()[0]}, select(state.sums()[1] == constant<V>(0), constant<V>(0), inputs.scaling.slope())};
  }

  template <class V>
  SUMEXP_INLINE static V emit(const Row<V>& row, const Place<V>& place, const Constants<V>& /*constants*/) {
    // Near 1, a probability is taken as 1 plus a series in its logarithm, which rounding to 1 would lose.
    constexpr double kSeriesReach = sizeof(Scalar<V>) == sizeof(float) ? 0x1p-7 : 0x1p-17;
    const V log = place.first;
    const Mask<V> is_near_one = abs(log) < constant<V>(kSeriesReach);
    const V series = log * fma(log, fma(log, constant<V>(1.0 / 6), constant<V>(0.5)), constant<V>(1));
    const V probability = select(is_near_one, series, exp2(log * constant<V>(kLog2E)));
    const V sum = row.results[0];
    const V own = select(is_near_one, place.second - sum, place.second);
    return select(sum == constant<V>(0), own, fma(-probability, sum, own)) * row.slope * place.cap_slope;
  }
};

}  // namespace sumexp::ops
