#pragma once

#include "ops/kl_divergence/math.hpp"

namespace sumexp::ops {

// beta KL(p || m) + (1 - beta) KL(q || m), with m = beta p + (1 - beta) q. kScores has p's logits and kFirst has q's.
// Emits the gradient in q.
//
// Each KL is summed as x log(x / m) - x + m, which is never negative, and of second order where p is close to q.
struct JensenShannon : RowOpDefaults {
  using Prior = KlDivergence;
  static constexpr int kPeaks = 2;
  // A maximum would lose NaN, so a broken row has a negative inverse.
  static constexpr int kPInverse = 0;
  static constexpr int kQInverse = 1;
  static constexpr int kLogRatio = 2;  // of q's total to p's
  static constexpr int kGiven = 3;
  static constexpr int kOfP = 0;  // KL(p || m)
  static constexpr int kOfQ = 1;  // KL(q || m)
  static constexpr int kSums = 2;
  static constexpr int kOperands = 1;
  static constexpr int kResults = 1;
  static constexpr bool kHasMask = false;
  static constexpr bool kSkipsRows = true;

  template <class V>
  struct Row {
    V results[kResults];
    V of_q;
    V factor;
  };

  template <class V>
  SUMEXP_INLINE static State<JensenShannon, V> start(const State<Prior, V>& prior, const Constants<V>& constants) {
    const Prior::Totals<V> totals = Prior::totals_of(prior, constants);
    return {{prior.peaks()[0], prior.peaks()[1], at_least(totals.p_inverse, constant<V>(-1)),
             at_least(totals.q_inverse, constant<V>(-1)), Prior::bounded(totals.log_ratio.value), constant<V>(0),
             constant<V>(0)}};
  }

  // The weights become p and q, and the lead log(p / q), which is finite where p is 0.
  template <class V>
  SUMEXP_INLINE static void reweigh(Place<V>& place, const V* given) {
    place.weight[0] = place.weight[0] * given[kPInverse];
    place.weight[1] = place.weight[1] * given[kQInverse];
    place.lead = Prior::bounded(fma(place.lead, place.scale, given[kLogRatio]));
  }

  // Everything is taken relative to the higher of p and q, so that either may underflow.
  template <class V>
  SUMEXP_INLINE static void fold(V* sums, const Place<V>& place, const Constants<V>& constants) {
    const Mask<V> p_is_low = place.lead < constant<V>(0);
    const V low = select(p_is_low, place.weight[0], place.weight[1]);
    const V high = select(p_is_low, place.weight[1], place.weight[0]);
    const V low_share = select(p_is_low, constants.shares[0], constants.shares[1]);
    const V high_share = select(p_is_low, constants.shares[1], constants.shares[0]);
    const V distance = min(abs(place.lead), constant<V>(kHighest<V> / 2));
    const V ratio = exp2(distance * constant<V>(-kLog2E));
    const V decay = select(is_slight(distance), slight_decay(distance), ratio - constant<V>(1));

    const Logarithm<V> mixture = logarithm_of(fma(low_share, ratio, high_share), low_share * decay);  // m / high
    const V of_high = high * mixture.remainder;
    const V log_low = -distance - mixture.value;  // of low / m
    const V of_low = select(is_slight(log_low), low * log_low * log_low * exp_curvature(log_low),
                            fma(low, log_low, -high_share * decay * high));
    sums[kOfP] = sums[kOfP] + select(p_is_low, of_low, of_high);
    sums[kOfQ] = sums[kOfQ] + select(p_is_low, of_high, of_low);
  }

  template <class V>
  SUMEXP_INLINE static Row<V> finish(const State<JensenShannon, V>& state, const RowInputs<V>& inputs,
                                     const Constants<V>& constants) {
    const V* sums = state.sums();
    const V zero = constant<V>(0);
    const V poison =
        select(state.given()[kPInverse] > zero && state.given()[kQInverse] > zero, zero, constant<V>(kNaN));
    return {{fma(constants.shares[0], sums[kOfP], fma(constants.shares[1], sums[kOfQ], poison))},
            sums[kOfQ],
            times_or_zero(inputs.upstream, fma(-constants.shares[1], inputs.scaling.slope(), poison))};
  }

  // (1 - beta) q (log(q / m) - KL(q || m)).
  template <class V>
  SUMEXP_INLINE static V emit(const Row<V>& row, const Place<V>& place, const Constants<V>& constants) {
    constexpr double kLargestLog = std::same_as<Scalar<V>, float> ? 88 : 660;  // beyond which q is next to nothing
    const V zero = constant<V>(0);
    const V log_ratio = min(place.lead, constant<V>(kLargestLog));
    const V ratio = exp2(log_ratio * constant<V>(kLog2E));
    const V growth = select(is_slight(log_ratio), slight_decay(-log_ratio), ratio - constant<V>(1));
    const V log_mixture =
        logarithm_of(fma(constants.shares[0], ratio, constants.shares[1]), constants.shares[0] * growth).value;
    return select(row.factor == zero, zero, place.weight[1] * (log_mixture + row.of_q) * row.factor * place.cap_slope);
  }
};

}  // namespace sumexp::ops
