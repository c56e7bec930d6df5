#pragma once

#include <cmath>
#include <type_traits>

#include "core/portable.hpp"

namespace sumexp::ops {

template <class T, class V, class... Lower>
SUMEXP_INLINE V horner(V x, double highest, Lower... lower) {
  using std::fma;
  V sum(static_cast<T>(highest));
  ((sum = fma(sum, x, V(static_cast<T>(lower)))), ...);
  return sum;
}

// 2^fraction on [0, 1], for a value type V of scalars T: minimax polynomials that are exactly 1 at 0, with relative
// errors of 8.3e-8 and 2.3e-16.
template <class T, class V>
SUMEXP_INLINE V exp2_of_fraction(V fraction) {
  if constexpr (std::is_same_v<T, float>) {
    return horner<T>(fraction, 0.0018671307384543125, 0.009017028597621018, 0.0557999146725179, 0.24016444957351055,
                     0.69315131187538, 1.0);
  } else {
    return horner<T>(fraction, 9.935330945015727e-09, 9.469649058238791e-08, 1.3310801476679923e-06,
                     1.5244895691443518e-05, 0.00015403939746608066, 0.0013333544569600095, 0.009618129384472682,
                     0.05550410863258434, 0.2402265069609468, 0.693147180559909, 1.0);
  }
}

}  // namespace sumexp::ops
