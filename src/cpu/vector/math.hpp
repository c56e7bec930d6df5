#pragma once

#include <array>
#include <limits>
#include <type_traits>

#include "cpu/vector/vector.hpp"
// After highway.h.
#include <hwy/contrib/math/math-inl.h>

// The functions that ops/ asks of a value type. Unlike Highway's own, they carry NaN and infinities through.
namespace sumexp::host::SUMEXP_TARGET {

template <class T>
SUMEXP_INLINE Vector<T> clamp(Vector<T> value, Vector<T> lowest, Vector<T> highest) {
#if SUMEXP_HAS_AVX2
  return min(highest, max(lowest, value));  // x86 gives the second operand if one is NaN
#else
  return select(value < lowest, lowest, select(value > highest, highest, value));
#endif
}

// 2^fraction on [0, 1]: minimax polynomials that are exactly 1 at 0, with relative errors of 8.3e-8 and 2.3e-16.
template <class T>
SUMEXP_INLINE Vector<T> exp2_of_fraction(Vector<T> fraction) {
  const auto horner = [&](double highest, auto... lower) SUMEXP_INLINE_LAMBDA {
    Vector<T> sum(static_cast<T>(highest));
    ((sum = fma(sum, fraction, Vector<T>(static_cast<T>(lower)))), ...);
    return sum;
  };
  if constexpr (std::is_same_v<T, float>) {
    return horner(0.0018671307384543125, 0.009017028597621018, 0.0557999146725179, 0.24016444957351055,
                  0.69315131187538, 1.0);
  } else {
    return horner(9.935330945015727e-09, 9.469649058238791e-08, 1.3310801476679923e-06, 1.5244895691443518e-05,
                  0.00015403939746608066, 0.0013333544569600095, 0.009618129384472682, 0.05550410863258434,
                  0.2402265069609468, 0.693147180559909, 1.0);
  }
}

// Within 3 ulp. float32 results below the smallest normal number are zero, since subnormals are slow on many
// processors. float64 keeps them, and in return may overflow early, from 2^960.
template <class T>
SUMEXP_INLINE Vector<T> exp2(Vector<T> power) {
  constexpr bool kIsFloat = std::is_same_v<T, float>;
#if SUMEXP_HAS_AVX512
  const Vector<T> lowest(kIsFloat ? T{-126} : T{-1076});
  // One instruction takes the fraction, and another scales by the rest.
  constexpr int kDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
  using Raw = typename Vector<T>::Raw;
  const auto native = power.raw.raw;
  if constexpr (kIsFloat) {
    const Vector<T> scaled = exp2_of_fraction<T>(Raw{_mm512_reduce_ps(native, kDown)});
    return Raw{_mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(native, lowest.raw.raw, _CMP_NLT_UQ), scaled.raw.raw, native)};
  } else {
    const Vector<T> scaled = exp2_of_fraction<T>(Raw{_mm512_reduce_pd(native, kDown)});
    return Raw{_mm512_maskz_scalef_pd(_mm512_cmp_pd_mask(native, lowest.raw.raw, _CMP_NLT_UQ), scaled.raw.raw, native)};
  }
#else
  constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
  constexpr T kBias = std::numeric_limits<T>::max_exponent - 1;
  constexpr T kHeadroom = kIsFloat ? 0 : 64;
  // The bounds have the exponent bits of zero and of infinity.
  const Vector<T> bounded = clamp(power, Vector<T>(-kBias - kHeadroom), Vector<T>(kBias + 1 - kHeadroom));
  const Vector<T> whole = hn::Floor(bounded.raw);
  // The sum has the biased exponent in its lowest bits.
  const Vector<T> biased = whole + Vector<T>(static_cast<T>(1ULL << kFractionBits) + kBias + kHeadroom);
  const auto exponent = hn::ShiftLeft<kFractionBits>(hn::BitCast(hn::RebindToUnsigned<Tag<T> >(), biased.raw));
  const Vector<T> result = exp2_of_fraction(bounded - whole) * hn::BitCast(Tag<T>(), exponent);
  return kIsFloat ? result : result * Vector<T>(T{0x1p-64});
#endif
}

// For values from -1 up.
template <class T>
SUMEXP_INLINE Vector<T> log1p(Vector<T> value) {
  const Vector<T> infinity(std::numeric_limits<T>::infinity());
  const Vector<T> finite = select(value == Vector<T>(T{-1}), -infinity, Vector<T>(hn::Log1p(Tag<T>(), value.raw)));
  return select(value < infinity, finite, value);
}

template <class T>
SUMEXP_INLINE Vector<T> tanh(Vector<T> value) {
  return select(value == value, Vector<T>(hn::Tanh(Tag<T>(), value.raw)), value);  // NOLINT(misc-redundant-expression)
}

}  // namespace sumexp::host::SUMEXP_TARGET
