#pragma once

#include <cmath>
#include <concepts>
#include <limits>

#include "core/gpu_scalars.hpp"
#include "core/portable.hpp"

// The mathematics in ops/ is written over a value type V: a scalar here, or a CPU vector that brings the same
// functions in its own namespace. V has arithmetic and comparisons, and V(scalar) fills it. Its masks have && || !.
// max and min may give either operand when one is NaN. Everything else carries NaN and infinities through.
namespace sumexp::ops {

template <class V>
struct ScalarOf {
  using Type = typename V::Scalar;
};
template <std::floating_point T>
struct ScalarOf<T> {
  using Type = T;
};

template <class V>
using Scalar = typename ScalarOf<V>::Type;
template <class V>
using Mask = decltype(std::declval<V>() < std::declval<V>());

template <class V>
SUMEXP_INLINE V constant(double value) {
  return V(static_cast<Scalar<V>>(value));
}

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kLog2E = 1.4426950408889634;
template <class V>
inline constexpr double kHighest = std::numeric_limits<Scalar<V>>::max();
template <class V>
inline constexpr double kTiny = std::numeric_limits<Scalar<V>>::min();

template <std::floating_point T>
SUMEXP_INLINE T select(bool condition, T yes, T no) {
  return condition ? yes : no;
}

template <std::floating_point T>
SUMEXP_INLINE T max(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<T, float>) return std::fmax(a, b);
#endif
  return a > b ? a : b;
}

template <std::floating_point T>
SUMEXP_INLINE T min(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<T, float>) return std::fmin(a, b);
#endif
  return a < b ? a : b;
}

// Results below the smallest normal number may come out as zero.
template <std::floating_point T>
SUMEXP_INLINE T exp2(T power) {
#ifdef __CUDA_ARCH__
  return on_gpu::exp2(power);
#else
  return std::exp2(power);
#endif
}

// Within 1 ulp, for values whose reciprocal is a normal number.
template <std::floating_point T>
SUMEXP_INLINE T reciprocal(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<T, float>) return on_gpu::reciprocal(value);
#endif
  return 1 / value;
}

template <std::floating_point T>
SUMEXP_INLINE T log1p(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<T, float>) return on_gpu::log1p(value);
#endif
  return std::log1p(value);
}

// Near 1, a float's error is absolute: 2e-7.
template <std::floating_point T>
SUMEXP_INLINE T ln(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<T, float>) return on_gpu::ln(value);
#endif
  return std::log(value);
}

// A vector's mask has its own.
SUMEXP_INLINE bool all_lanes(bool condition) { return condition; }

using std::abs;
using std::fma;
using std::tanh;

// As max, but NaN always gives `floor`.
template <class V>
SUMEXP_INLINE V at_least(V value, V floor) {
  if constexpr (std::floating_point<V>) return max(value, floor);
  return select(value > floor, value, floor);
}

// a * b, where a zero `a` wins over an infinite or NaN `b`.
template <class V>
SUMEXP_INLINE V times_or_zero(V a, V b) {
  return select(a == constant<V>(0), a, a * b);
}

}  // namespace sumexp::ops
