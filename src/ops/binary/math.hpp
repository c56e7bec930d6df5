#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/convert.hpp"
#include "tensor/map_problem.hpp"

// The binary operations, over a type of Arithmetic.
namespace sumexp::ops {

constexpr bool is_arithmetic(BinaryOp op) { return op <= BinaryOp::divide; }
constexpr bool is_division(BinaryOp op) { return op == BinaryOp::divide || op == BinaryOp::divide_or_zero; }
constexpr bool is_comparison(BinaryOp op) { return op >= BinaryOp::less; }

// Whether arrays of T can be inputs to arithmetic in C.
template <class C, class T>
inline constexpr bool kReadsAs = sizeof(T) <= sizeof(C) && (std::is_floating_point_v<C> || std::is_integral_v<T>);

// A result to its array's type. Only uint64 results come from Int128.
template <class T, class C>
SUMEXP_INLINE T narrow(C value) {
  return convert<T>(static_cast<std::conditional_t<std::is_same_v<C, Int128>, std::uint64_t, C>>(value));
}

// Integers are added and multiplied as unsigned ones, which wrap.
template <class C>
using Wrapping = std::conditional_t<std::is_floating_point_v<C>, C,
                                    std::conditional_t<sizeof(C) == 4, std::uint32_t, std::uint64_t>>;

// Out of line, since a kernel would otherwise hold a copy for each of a thread's elements.
// A negative power of an integer is rounded toward zero.
template <class C>
#ifdef __CUDACC__
__host__ __device__
#endif
    __attribute__((noinline)) static C power(C base, C exponent) {
  if constexpr (std::is_floating_point_v<C>) {
    return std::pow(base, exponent);
  } else {
    if (exponent < 0) return base != 1 && base != -1 ? 0 : (exponent & 1) != 0 ? base : 1;
    Wrapping<C> result = 1;
    for (auto square = static_cast<Wrapping<C>>(base); exponent != 0; exponent >>= 1, square *= square) {
      if ((exponent & 1) != 0) result *= square;
    }
    return static_cast<C>(result);
  }
}

// In the next two, V may be a CPU vector too.
template <class V>
SUMEXP_INLINE V unless_zero(V tested, V otherwise) {
  if constexpr (std::is_arithmetic_v<V>) {
    return tested == 0 ? 0 : otherwise;
  } else {
    return select(tested == V(0.0F), V(0.0F), otherwise);
  }
}

template <BinaryOp kOp, class V>
SUMEXP_INLINE V arithmetic(V a, V b) {
  if constexpr (kOp == BinaryOp::add) return a + b;
  if constexpr (kOp == BinaryOp::subtract) return a - b;
  if constexpr (kOp == BinaryOp::multiply) return a * b;
  if constexpr (kOp == BinaryOp::divide) return a / b;
  if constexpr (kOp == BinaryOp::multiply_or_zero) return unless_zero(a, unless_zero(b, a * b));
  if constexpr (kOp == BinaryOp::divide_or_zero) return unless_zero(a, a / b);
}

template <BinaryOp kOp, class C>
SUMEXP_INLINE auto apply(C a, C b) {
  if constexpr (is_arithmetic(kOp))
    return static_cast<C>(arithmetic<kOp>(static_cast<Wrapping<C>>(a), static_cast<Wrapping<C>>(b)));
  if constexpr (kOp == BinaryOp::power) return ops::power(a, b);
  if constexpr (kOp == BinaryOp::maximum) return (a > b) | (a != a) ? a : b;
  if constexpr (kOp == BinaryOp::minimum) return (a < b) | (a != a) ? a : b;
  if constexpr (kOp == BinaryOp::less) return a < b;
  if constexpr (kOp == BinaryOp::less_equal) return a <= b;
  if constexpr (kOp == BinaryOp::equal) return a == b;
  if constexpr (kOp == BinaryOp::not_equal) return a != b;
}

// Calls `visitor.operator()<op>()`. Calls are canonical: they have swapped the operands of greater and greater_equal,
// and they divide only floats.
template <class C, class Visitor>
SUMEXP_INLINE void visit_binary(BinaryOp op, Visitor&& visitor) {
  switch (op) {
    case BinaryOp::add: return visitor.template operator()<BinaryOp::add>();
    case BinaryOp::subtract: return visitor.template operator()<BinaryOp::subtract>();
    case BinaryOp::multiply: return visitor.template operator()<BinaryOp::multiply>();
    case BinaryOp::multiply_or_zero: return visitor.template operator()<BinaryOp::multiply_or_zero>();
    case BinaryOp::power: return visitor.template operator()<BinaryOp::power>();
    case BinaryOp::maximum: return visitor.template operator()<BinaryOp::maximum>();
    case BinaryOp::minimum: return visitor.template operator()<BinaryOp::minimum>();
    case BinaryOp::less: return visitor.template operator()<BinaryOp::less>();
    case BinaryOp::less_equal: return visitor.template operator()<BinaryOp::less_equal>();
    case BinaryOp::equal: return visitor.template operator()<BinaryOp::equal>();
    case BinaryOp::not_equal: return visitor.template operator()<BinaryOp::not_equal>();
    default:
      if constexpr (std::is_floating_point_v<C>) {
        if (op == BinaryOp::divide) return visitor.template operator()<BinaryOp::divide>();
        visitor.template operator()<BinaryOp::divide_or_zero>();
      }
  }
}

}  // namespace sumexp::ops
