#pragma once

#include "ops/cross_entropy/target_gradient.hpp"
#include "rows/total.hpp"

// These operations emit the gradient.
namespace sumexp::ops {

struct CrossEntropyOp : LogTotalOp<> {
  static constexpr int kResults = 1;
  static constexpr bool kHasTarget = true;

  template <class V>
  struct Loss {
    V value;
    V z_mass;             // what the z-loss adds to the targets' mass, in the gradient
    V factor;             // of the gradient
    V factor_over_total;  // the same, for weights
  };

  // The targets add up to `mass`, and `cross` is their product with the gaps.
  template <class Op, class V>
  SUMEXP_INLINE static Loss<V> loss_of(V mass, V cross, const State<Op, V>& state, const RowInputs<V>& inputs,
                                       const Constants<V>& constants) {
    const auto [inverse, log_total, logsumexp, no_sink] = normalizer_of(state, inputs, constants);
    const V z_term = times_or_zero(constants.z_loss, logsumexp);
    const V loss = fma(-cross, inputs.scaling.scale, mass * log_total) + times_or_zero(z_term, logsumexp);

    const V slope = select(inverse == constant<V>(0), inverse, inputs.scaling.slope() * constants.result_sign);
    const V factor = times_or_zero(inputs.upstream, slope);
    return {loss * constants.result_sign, z_term + z_term, factor, times_or_zero(factor, inverse)};
  }
};

// One class a row, without smoothing.
struct CrossEntropy : CrossEntropyOp {
  static constexpr int kSums = kPickedSum + 1;
  static constexpr bool kPicks = true;

  template <class V>
  struct Row {
    V results[kResults];
    V weight_factor;
    TargetGradient<V> target;
  };

  template <class V>
  SUMEXP_INLINE static Row<V> finish(const State<CrossEntropy, V>& state, const RowInputs<V>& inputs,
                                     const Constants<V>& constants) {
    const V mass = inputs.target_weight;
    const V gap = picked_gap(state, inputs.scaling);
    const Loss<V> loss = loss_of(mass, times_or_zero(mass, gap), state, inputs, constants);
    const V at_peak = times_or_zero(loss.factor_over_total, fma(-mass, SplitTotal::others(state.sums()), loss.z_mass));
    return {{loss.value},
            times_or_zero(loss.factor_over_total, mass + loss.z_mass),
            {gap, times_or_zero(loss.factor, -mass), at_peak}};
  }

  template <class V>
  SUMEXP_INLINE static V emit(const Row<V>& row, const Place<V>& place, const Constants<V>& /*constants*/) {
    return row.target.join(times_or_zero(row.weight_factor, place.weight[0]), place) * place.cap_slope;
  }
};

// Targets spread over the classes, by label smoothing or by probabilities in kFirst. kSecond has class weights.
// Under a mask, smoothing spreads over the visible classes. Their count is known only at the end, so the state then
// keeps the smoothing's mass and cross term apart.
template <bool kMasked>
struct SpreadTargets : CrossEntropyOp {
  static constexpr int kMass = SplitTotal::kSums;
  static constexpr int kCross = kMass + 1;
  static constexpr int kSmoothingMass = kCross + 1;
  static constexpr int kSmoothingCross = kCross + 2;
  static constexpr int kVisible = kCross + 3;
  static constexpr int kSums = (kMasked ? kVisible : kCross) + 1;
  static constexpr int kOperands = 2;
  static constexpr bool kHasMask = kMasked;

  // The two target factors add up to the gradient's. Kept apart, they spare a dominant place any cancellation.
  template <class V>
  struct Row {
    V results[kResults];
    V weight_factor;
    V peak_target_factor;
    V rest_target_factor;
    V smoothing_share;
  };

  template <class V>
  SUMEXP_INLINE static V target_of(const Place<V>& place, V smoothing_share, const Constants<V>& constants) {
    const V given = select(place.is_target, constant<V>(1), place.first);
    return fma(given, constants.target_share, smoothing_share) * place.second;
  }

  template <class V>
  SUMEXP_INLINE static void fold(V* sums, const Place<V>& place, const Constants<V>& constants) {
    const V zero = constant<V>(0);
    const auto add = [&](int mass, Mask<V> is_left_out, V target) SUMEXP_INLINE_LAMBDA {
      target = select(is_left_out, zero, target);
      sums[mass] = sums[mass] + target;
      sums[mass + 1] = sums[mass + 1] + times_or_zero(target, place.gap[0]);
    };
    SplitTotal::fold(sums, place);
    if constexpr (kMasked) {
      // A hidden class index still counts, and makes the loss infinite.
      add(kMass, place.hidden && !place.is_target, target_of(place, zero, constants));
      add(kSmoothingMass, place.hidden, constants.smoothing_share * place.second);
      sums[kVisible] = select(place.hidden, sums[kVisible], sums[kVisible] + constant<V>(1));
    } else {
      add(kMass, place.hidden, target_of(place, constants.smoothing_share, constants));
    }
  }

  template <class V>
  SUMEXP_INLINE static void rebase(V* sums, const Drop<V>* drops) {
    SplitTotal::rebase(sums, drops[0]);
    sums[kCross] = sums[kCross] + times_or_zero(sums[kMass], drops[0].gap);
    if constexpr (kMasked)
      sums[kSmoothingCross] = sums[kSmoothingCross] + times_or_zero(sums[kSmoothingMass], drops[0].gap);
  }

  template <class V>
  SUMEXP_INLINE static Row<V> finish(const State<SpreadTargets, V>& state, const RowInputs<V>& inputs,
                                     const Constants<V>& constants) {
    const V* sums = state.sums();
    V mass = sums[kMass];
    V cross = sums[kCross];
    V share = constants.smoothing_share;
    if constexpr (kMasked) {
      const V ratio = constants.classes / max(sums[kVisible], constant<V>(1));
      // The gain carries a bad target's NaN into a row that is all hidden.
      mass = fma(sums[kSmoothingMass], ratio, mass) + inputs.scaling.gain * constant<V>(0);
      cross = fma(sums[kSmoothingCross], ratio, cross);
      share = share * ratio;
    }
    const Loss<V> loss = loss_of(mass, cross, state, inputs, constants);
    const V factor = loss.factor_over_total;
    return {{loss.value}, factor * (mass + loss.z_mass), times_or_zero(factor, sums[0]), factor * sums[1], share};
  }

  template <class V>
  SUMEXP_INLINE static V emit(const Row<V>& row, const Place<V>& place, const Constants<V>& constants) {
    const V target = target_of(place, row.smoothing_share, constants);
    const V near = fma(place.weight[0], row.weight_factor, -target * row.peak_target_factor);
    const V zero = constant<V>(0);
    return select(row.peak_target_factor == zero, zero, fma(-target, row.rest_target_factor, near)) * place.cap_slope;
  }
};

using SoftCrossEntropy = SpreadTargets<false>;
using MaskedSoftCrossEntropy = SpreadTargets<true>;

}  // namespace sumexp::ops
