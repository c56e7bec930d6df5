#pragma once

#include <array>
#include <limits>
#include <type_traits>

#include "core/exp2_polynomial.hpp"
#include "runtime/cpu/vector/vector.hpp"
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
    const Vector<T> scaled = ops::exp2_of_fraction<T, Vector<T>>(Raw{_mm512_reduce_ps(native, kDown)});
    return Raw{_mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(native, lowest.raw.raw, _CMP_NLT_UQ), scaled.raw.raw, native)};
  } else {
    const Vector<T> scaled = ops::exp2_of_fraction<T, Vector<T>>(Raw{_mm512_reduce_pd(native, kDown)});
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
  const auto exponent = hn::ShiftLeft<kFractionBits>(hn::BitCast(hn::RebindToUnsigned<Tag<T>>(), biased.raw));
  const Vector<T> result = ops::exp2_of_fraction<T>(bounded - whole) * hn::BitCast(Tag<T>(), exponent);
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

// For values from 0 up.
template <class T>
SUMEXP_INLINE Vector<T> ln(Vector<T> value) {
  const Vector<T> infinity(std::numeric_limits<T>::infinity());
  const Vector<T> finite = select(value == Vector<T>(T{0}), -infinity, Vector<T>(hn::Log(Tag<T>(), value.raw)));
  return select(value < infinity, finite, value);
}

template <class T>
SUMEXP_INLINE Vector<T> tanh(Vector<T> value) {
  return select(value == value, Vector<T>(hn::Tanh(Tag<T>(), value.raw)), value);  // NOLINT(misc-redundant-expression)
}

}  // namespace sumexp::host::SUMEXP_TARGET
