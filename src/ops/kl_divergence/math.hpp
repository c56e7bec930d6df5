#pragma once

#include "ops/kl_divergence/remainders.hpp"
#include "rows/total.hpp"

namespace sumexp::ops {

// kScores has p's logits and kFirst has q's. Emits the gradient in one of them.
//
// With u and v for a place's weights in p and q, and d = log(u / v), KL is sum(u d) / sum(u) + log(sum(v) / sum(u)).
// Where p is close to q those two cancel. There it is taken from sum(v - u + u d), whose terms are of second order in d
// and never negative.
struct KlDivergence : RowOpDefaults {
  static constexpr int kPeaks = 2;
  static constexpr int kOfP = 0;        // u
  static constexpr int kOfQ = 1;        // v
  static constexpr int kCross = 2;      // u d, with d in keys; +inf or NaN if q is 0 where p is not
  static constexpr int kExcess = 3;     // v - u
  static constexpr int kRemainder = 4;  // v - u + u d
  static constexpr int kSums = 5;
  static constexpr int kRoughSums = 3;
  static constexpr int kOperands = 1;
  static constexpr int kResults = 1;
  static constexpr bool kSkipsRows = true;
  static constexpr bool kHasTwoGradients = true;

  template <class V>
  struct Row {
    V results[kResults];
    // It turns a place's lead in scores into log(p / q); for the gradient in p, its lead in keys into that less KL.
    V offset;
    V p_factor;  // 0 if the gradient is
    V q_factor;
  };

  template <class V>
  struct Totals {
    V p_inverse;
    V q_inverse;
    V excess;  // of q's total over p's, as a share of p's
    Logarithm<V> log_ratio;
  };

  // Finite where p is 0, so that such a place adds nothing.
  template <class V>
  SUMEXP_INLINE static V bounded(V lead) {
    return at_least(lead, constant<V>(-kHighest<V> / 2));
  }

  template <class V>
  SUMEXP_INLINE static void fold(V* sums, const Place<V>& place, const Constants<V>& /*constants*/) {
    const V lead = bounded(place.lead);
    const V log_ratio = lead * place.scale;
    const V cross = place.weight[0] * lead;
    const V linear = cross * place.scale;
    const V bend = log_ratio * exp_curvature(log_ratio);
    const V excess = select(is_slight(log_ratio), fma(linear, bend, -linear), place.weight[1] - place.weight[0]);
    sums[kOfP] = sums[kOfP] + place.weight[0];
    sums[kOfQ] = sums[kOfQ] + place.weight[1];
    sums[kExcess] = sums[kExcess] + excess;
    sums[kCross] = sums[kCross] + cross;
    sums[kRemainder] = sums[kRemainder] + select(is_slight(log_ratio), linear * bend, excess + linear);
  }

  template <class V>
  SUMEXP_INLINE static void fold_roughly(V* sums, const Place<V>& place) {
    sums[kOfP] = sums[kOfP] + place.weight[0];
    sums[kOfQ] = sums[kOfQ] + place.weight[1];
    sums[kCross] = fma(place.weight[0], bounded(place.gap[0] - place.gap[1]), sums[kCross]);
  }

  // Rough sums err by a rounding of their part's weight. A row's KL is at least each part's own times that weight, so
  // they will do for a part whose own KL is not small.
  template <class V>
  SUMEXP_INLINE static Mask<V> complete(V* sums, const Scaling<V>& scaling) {
    constexpr double kLeastDivergence = 1.0 / 16;
    sums[kExcess] = sums[kOfQ] - sums[kOfP];
    sums[kRemainder] = fma(sums[kCross], scaling.scale, sums[kExcess]);
    const V power =
        fma(sums[kCross] * reciprocal(sums[kOfP]), scaling.scale_log2, constant<V>(-kLeastDivergence * kLog2E));
    const V raised = sums[kOfQ] * exp2(power);
    return sums[kOfP] == constant<V>(0) || (raised >= sums[kOfP] && raised < constant<V>(kInfinity));
  }

  template <class V>
  SUMEXP_INLINE static void rebase(V* sums, const Place<V>& old) {
    const V shift = old.lead * old.scale;
    const V curved = shift * shift * exp_curvature(shift);
    const V decay = (curved - shift) * old.weight[0];
    const V of_p = sums[kOfP] * old.weight[0];
    const V remainder = fma(of_p, curved, fma(sums[kExcess], decay, sums[kRemainder] * old.weight[0]));
    const V excess = fma(sums[kOfP], decay, sums[kExcess] * old.weight[1]);
    sums[kOfP] = of_p;
    sums[kOfQ] = sums[kOfQ] * old.weight[1];
    sums[kCross] = fma(sums[kCross], old.weight[0], times_or_zero(of_p, old.lead));
    sums[kExcess] = select(is_slight(shift), excess, sums[kOfQ] - of_p);
    sums[kRemainder] = select(is_slight(shift), remainder, fma(sums[kCross], old.scale, sums[kExcess]));
  }

  template <class V>
  SUMEXP_INLINE static Totals<V> totals_of(const State<KlDivergence, V>& state, const Constants<V>& constants) {
    const V* sums = state.sums();
    const V p_inverse = inverse_total(sums[kOfP], constants);
    const V excess = sums[kExcess] * p_inverse;
    return {p_inverse, inverse_total(sums[kOfQ], constants), excess, logarithm_of(sums[kOfQ] * p_inverse, excess)};
  }

  template <class V>
  SUMEXP_INLINE static Row<V> finish(const State<KlDivergence, V>& state, const RowInputs<V>& inputs,
                                     const Constants<V>& constants) {
    const V* sums = state.sums();
    const V zero = constant<V>(0);
    const V infinity = constant<V>(kInfinity);
    const V scale = inputs.scaling.scale;
    const auto [p_inverse, q_inverse, excess, log_ratio] = totals_of(state, constants);
    const Mask<V> is_finite = sums[kCross] < infinity;
    const V mean = select(is_finite, sums[kCross] * p_inverse, infinity);
    const V divergence = select(is_slight_excess(excess), fma(sums[kRemainder], p_inverse, -log_ratio.remainder),
                                fma(mean, scale, log_ratio.value));
    const V result = select(is_finite, select(divergence < zero, zero, divergence), infinity);

    const V slope = select(p_inverse == zero, zero, inputs.scaling.slope());
    const Mask<V> of_q = constants.gradient_of_first == constant<V>(1);
    const V poison = (p_inverse + q_inverse) * zero;
    const V p_slope = fma(select(of_q, slope, slope * scale), p_inverse, poison);
    return {{result + poison},
            select(of_q, log_ratio.value, -mean),
            times_or_zero(inputs.upstream, select(slope == zero, zero, p_slope)),
            inputs.upstream * slope * q_inverse};
  }

  // q - p, times the row's factor, which `p` already has. A half needs only two terms of the series.
  template <class V>
  SUMEXP_INLINE static V excess_of_q(V p, const Row<V>& row, const Place<V>& place) {
    const V log_ratio = fma(place.lead, place.scale, row.offset);
    const V difference = fma(place.weight[1], row.q_factor, -p);
    if (!place.emits_half) return select(is_slight(log_ratio), p * slight_decay(log_ratio), difference);
    const V decay = log_ratio * fma(log_ratio, constant<V>(0.5), constant<V>(-1));
    return select(abs(log_ratio) < constant<V>(0.025), p * decay, difference);
  }

  template <class V>
  SUMEXP_INLINE static V emit(const Row<V>& row, const Place<V>& place, const Constants<V>& constants) {
    const V zero = constant<V>(0);
    const V p = place.weight[0] * row.p_factor;
    const V gradient = all_lanes(constants.gradient_of_first == constant<V>(1))
                           ? excess_of_q(p, row, place)
                           : times_or_zero(p, place.lead + row.offset);
    return select(row.p_factor == zero, zero, gradient * place.cap_slope);
  }
};

}  // namespace sumexp::ops
