#pragma once

#include "core/exp2_polynomial.hpp"
#include "core/value.hpp"

// What is left of exp and log without their linear terms. A divergence between nearly equal distributions is a sum of
// such remainders, so they come from series wherever the subtraction would cancel. Floats take Chebyshev interpolants,
// within 9e-7 and 3e-7, and doubles Taylor's series.
namespace sumexp::ops {

// Whether exp_curvature holds. False for NaN.
template <class V>
SUMEXP_INLINE Mask<V> is_slight(V x) {
  return abs(x) < constant<V>(0.5);
}

// (exp(-x) - 1 + x) / x^2.
template <class V>
SUMEXP_INLINE V exp_curvature(V x) {
  if constexpr (std::same_as<Scalar<V>, float>) {
    return horner<float>(x, 0.0013966609523384844, -0.008395553052538259, 0.041666180575512635, -0.16666277456071366,
                         0.5);
  } else {
    return horner<double>(-x, 1 / 1307674368000.0, 1 / 87178291200.0, 1 / 6227020800.0, 1 / 479001600.0, 1 / 39916800.0,
                          1 / 3628800.0, 1 / 362880.0, 1 / 40320.0, 1 / 5040.0, 1 / 720.0, 1 / 120.0, 1 / 24.0, 1 / 6.0,
                          0.5);
  }
}

// exp(-x) - 1, for a slight x.
template <class V>
SUMEXP_INLINE V slight_decay(V x) {
  return x * fma(x, exp_curvature(x), constant<V>(-1));
}

// Whether log_remainder holds. False for NaN.
template <class V>
SUMEXP_INLINE Mask<V> is_slight_excess(V x) {
  return abs(x) < constant<V>(0.25);
}

// x - log(1 + x).
template <class V>
SUMEXP_INLINE V log_remainder(V x) {
  if constexpr (std::same_as<Scalar<V>, float>) {
    return x * x *
           horner<float>(x, 0.1366940510436377, -0.15583460010325975, 0.16629394617473284, -0.1995865200145904,
                         0.25000293101200194, -0.3333365844925094, 0.5);
  } else {
    // log(1 + x) is 2 atanh(z), whose series is much shorter, and x - 2 z is x z.
    const V z = x / (x + constant<V>(2));
    const V square = z * z;
    const V tail =
        horner<double>(square, 2 / 19.0, 2 / 17.0, 2 / 15.0, 2 / 13.0, 2 / 11.0, 2 / 9.0, 2 / 7.0, 2 / 5.0, 2 / 3.0);
    return z * fma(-square, tail, x);
  }
}

template <class V>
struct Logarithm {
  V value;
  V remainder;  // the ratio's excess over 1, less the logarithm
};

// Of a ratio whose excess over 1 is known too, each with its relative accuracy.
template <class V>
SUMEXP_INLINE Logarithm<V> logarithm_of(V ratio, V excess) {
  const V remainder = log_remainder(excess);
  const V value = select(is_slight_excess(excess), excess - remainder, ln(ratio));
  return {value, select(is_slight_excess(excess), remainder, excess - value)};
}

}  // namespace sumexp::ops
