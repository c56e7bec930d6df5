#pragma once

#include <cmath>
#include <limits>

#include "core/value.hpp"
#include "ops/binary/math.hpp"
#include "runtime/cpu/vector/math.hpp"
#include "runtime/cpu/vector/stored.hpp"

namespace sumexp::host::SUMEXP_TARGET {

// For finite operands, but for zero to the power of zero.
SUMEXP_INLINE Vector<double> finite_power(Vector<double> base, Vector<double> exponent) {
  using V = Vector<double>;
  const V zero(0.0);
  const V logarithm = select(base == zero, V(-ops::kInfinity), V(hn::Log2(Tag<double>(), abs(base).raw)));
  const V magnitude = exp2(exponent * logarithm);
  const auto is_whole = [](V value) SUMEXP_INLINE_LAMBDA { return V(hn::Floor(value.raw)) == value; };
  const V of_whole = select(is_whole(exponent * V(0.5)), magnitude, V(hn::CopySign(magnitude.raw, base.raw)));
  return select(is_whole(exponent), of_whole, select(base < zero, V(ops::kNaN), magnitude));
}

// Returns false, having done nothing, unless the exponent is one of a few that need no logarithm.
template <class Float>
bool raise_simply(const Float* bases, Float exponent, Float* results, int count) {
  const auto each = [&](auto raise) SUMEXP_INLINE_LAMBDA {
#pragma GCC ivdep  // the result is apart from the bases, or exactly them
    for (int i = 0; i < count; ++i) results[i] = static_cast<Float>(raise(bases[i]));
    return true;
  };
  constexpr Float kInfinity = std::numeric_limits<Float>::infinity();
  if (exponent == 2) return each([](Float base) { return base * base; });
  if (exponent == 3) return each([](double base) { return base * base * base; });
  if (exponent == -1) return each([](Float base) { return 1 / base; });
  if (exponent == Float{0.5})
    return each([](Float base) { return std::sqrt(base == -kInfinity ? kInfinity : base) + 0; });
  return false;
}

// Returns how many it has done. Powers of float32 are taken in float64, so that they round as the C library's do.
template <bool kRepeatsExponent, class Float>
int raise_to_powers(const Float* bases, const Float* exponents, Float* results, int count) {
  if (kRepeatsExponent && raise_simply(bases, *exponents, results, count)) return count;
  using V = Vector<double>;
  constexpr int kCount = kLanes<double>;
  int done = 0;
  if constexpr (std::is_same_v<Float, float> && kConvertsInRegisters<double, Float>) {
    const V repeated(static_cast<double>(*exponents));
    for (; done + kCount <= count; done += kCount) {
      const V base = load_as_vector<double>(bases + done);
      const V exponent = kRepeatsExponent ? repeated : load_as_vector<double>(exponents + done);
      const V size = abs(base) + abs(exponent);
      if (hn::AllTrue(Tag<double>(), (size > V(0.0) && size < V(ops::kInfinity)).raw)) {
        store_as(finite_power(base, exponent), results + done);
        continue;
      }
      for (int i = done; i < done + kCount; ++i) results[i] = ops::power(bases[i], exponents[kRepeatsExponent ? 0 : i]);
    }
  }
  return done;
}

}  // namespace sumexp::host::SUMEXP_TARGET
