#pragma once

#include "rows/total.hpp"

namespace sumexp::ops {

// kScores has p's logits and kFirst has q's. Emits the gradient in one of them.
struct KlDivergence : RowOpDefaults {
  static constexpr int kPeaks = 2;
  // The sums are a SplitTotal of p's weights, one of q's, and the sum of p's weight * (p's gap - q's gap).
  static constexpr int kOfQ = SplitTotal::kSums;
  static constexpr int kCross = 2 * SplitTotal::kSums;
  static constexpr int kSums = kCross + 1;
  static constexpr int kOperands = 1;
  static constexpr int kResults = 1;

  template <class V>
  struct Row {
    V results[kResults];
    V p_factor;
    V q_factor;
    V cross_factor;
    V at_both_peaks;  // the whole gradient there, where p and q would cancel
    V upstream;       // 0 if p has nothing to sum
  };

  // weight * (p_gap - q_gap). It is 0 where p is, and otherwise +inf where q is 0, even if the weight underflowed.
  template <class V>
  SUMEXP_INLINE static V cross_of(V weight, V p_gap, V q_gap) {
    const V difference = p_gap - q_gap;
    const V product = select(difference == constant<V>(kInfinity), difference, weight * difference);
    return select(p_gap == constant<V>(-kInfinity), constant<V>(0), product);
  }

  template <class V>
  SUMEXP_INLINE static void fold(V* sums, const Place<V>& place, const Constants<V>& /*constants*/) {
    SplitTotal::fold(sums, place);
    SplitTotal::fold(sums + kOfQ, place, 1);
    sums[kCross] = sums[kCross] + cross_of(place.weight[0], place.gap[0], place.gap[1]);
  }

  template <class V>
  SUMEXP_INLINE static void rebase(V* sums, const Drop<V>* drops) {
    SplitTotal::rebase(sums, drops[0]);
    SplitTotal::rebase(sums + kOfQ, drops[1]);
    const V shrunk =
        sums[kCross] * drops[0].weight + times_or_zero(SplitTotal::total(sums), drops[0].gap - drops[1].gap);
    sums[kCross] = select(sums[kCross] == constant<V>(kInfinity), sums[kCross], shrunk);
  }

  template <class V>
  SUMEXP_INLINE static Row<V> finish(const State<KlDivergence, V>& state, const RowInputs<V>& inputs,
                                     const Constants<V>& constants) {
    const V* sums = state.sums();
    const V zero = constant<V>(0);
    const V p_inverse = inverse_total(SplitTotal::total(sums), constants);
    const V q_inverse = inverse_total(SplitTotal::total(sums + kOfQ), constants);
    const V mean = sums[kCross] * p_inverse * inputs.scaling.scale;
    // log(q's total / p's), from whichever ratio is above 1, where log1p loses nothing.
    const V excess = (sums[kOfQ] - sums[0]) + (sums[kOfQ + 1] - sums[1]);
    const V log_ratio = log1p(abs(excess) * select(excess < zero, q_inverse, p_inverse));
    const V divergence = mean + select(excess < zero, -log_ratio, log_ratio) + q_inverse * zero;
    const V factor = inputs.upstream * inputs.scaling.slope();
    const Mask<V> of_q = constants.gradient_of_first == constant<V>(1);
    return {{select(divergence < zero, zero, divergence)},
            -select(of_q, constant<V>(1), mean) * p_inverse * factor,
            select(of_q, q_inverse * factor, zero),
            select(of_q, zero, inputs.scaling.scale * p_inverse * factor),
            -select(of_q, excess * q_inverse, mean) * p_inverse * factor,
            select(p_inverse == zero, zero, inputs.upstream)};
  }

  template <class V>
  SUMEXP_INLINE static V emit(const Row<V>& row, const Place<V>& place, const Constants<V>& /*constants*/) {
    const V cross = times_or_zero(row.cross_factor, cross_of(place.weight[0], place.gap[0], place.gap[1]));
    const V zero = constant<V>(0);
    const V gradient = select(place.gap[0] == zero && place.gap[1] == zero, row.at_both_peaks,
                              fma(place.weight[0], row.p_factor, fma(place.weight[1], row.q_factor, cross)));
    return select(row.upstream == zero, zero, gradient * place.cap_slope);
  }
};

}  // namespace sumexp::ops
