#pragma once

#include "scores/place.hpp"

namespace sumexp::ops {

// The gradient at a row's target is what any place gets, plus a term of its own. The two cancel where the target has
// almost all the probability, so for a target at the peak the operation works out their sum itself.
template <class V>
struct TargetGradient {
  TargetGradient() = default;
  SUMEXP_INLINE TargetGradient(V target_gap, V own_term, V sum_at_peak)
      : share(select(target_gap == constant<V>(0), constant<V>(0), constant<V>(1))),
        offset(select(target_gap == constant<V>(0), sum_at_peak, own_term)) {}

  // `spread` is what the place gets if it is not the target.
  [[nodiscard]] SUMEXP_INLINE V join(V spread, const Place<V>& place) const {
    return select(place.is_target, fma(spread, share, offset), spread);
  }

  V share;
  V offset;
};

}  // namespace sumexp::ops
