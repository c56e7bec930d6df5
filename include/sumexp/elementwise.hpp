#pragma once

#include <concepts>
#include <cstdint>
#include <variant>

#include "sumexp/context.hpp"

namespace sumexp {

// An array or a number. As in NumPy, a number takes the array's dtype unless it is of a higher kind.
struct Operand : std::variant<View, bool, std::int64_t, std::uint64_t, double> {
  Operand(const View& array) : variant(array) {}
  template <std::same_as<bool> T>
  Operand(T number) : variant(number) {}
  template <std::signed_integral T>
  Operand(T number) : variant(std::int64_t{number}) {}
  template <std::unsigned_integral T>
    requires(!std::same_as<T, bool>)
  Operand(T number) : variant(std::uint64_t{number}) {}
  template <std::floating_point T>
  Operand(T number) : variant(static_cast<double>(number)) {}

  [[nodiscard]] const View* array() const& { return std::get_if<View>(this); }
  void array() const&& = delete;  // the pointer would dangle
};

// NumPy's promotion. bfloat16 behaves as float16 does, and the two together give float32.
DType promote(DType a, DType b);

enum class BinaryOp : std::uint8_t {
  add,
  subtract,
  multiply,
  multiply_or_zero,
  divide_or_zero,
  divide,
  power,
  maximum,
  minimum,
  less,
  less_equal,
  greater,
  greater_equal,
  equal,
  not_equal,
};

// A function of two operands with NumPy's broadcasting and promotion. A new result has the order of dimensions of the
// larger operand. `out` may be one of the operands.
struct Binary {
  BinaryOp op;

  Tensor operator()(const Operand& a, const Operand& b, const Context& context = {}) const;
  void operator()(const Operand& a, const Operand& b, const View& out, const Context& context = {}) const;
  [[nodiscard]] const char* name() const;
};

inline constexpr Binary add{BinaryOp::add};
inline constexpr Binary subtract{BinaryOp::subtract};
inline constexpr Binary multiply{BinaryOp::multiply};
inline constexpr Binary divide{BinaryOp::divide};
inline constexpr Binary power{BinaryOp::power};
inline constexpr Binary maximum{BinaryOp::maximum};
inline constexpr Binary minimum{BinaryOp::minimum};
inline constexpr Binary less{BinaryOp::less};
inline constexpr Binary less_equal{BinaryOp::less_equal};
inline constexpr Binary greater{BinaryOp::greater};
inline constexpr Binary greater_equal{BinaryOp::greater_equal};
inline constexpr Binary equal{BinaryOp::equal};
inline constexpr Binary not_equal{BinaryOp::not_equal};

// For the chain rule: a factor or a dividend of 0 gives 0, even against an infinity, NaN or a divisor of 0.
inline constexpr Binary multiply_or_zero{BinaryOp::multiply_or_zero};
inline constexpr Binary divide_or_zero{BinaryOp::divide_or_zero};

// On the default stream.
inline Tensor operator+(const Operand& a, const Operand& b) { return add(a, b); }
inline Tensor operator-(const Operand& a, const Operand& b) { return subtract(a, b); }
inline Tensor operator*(const Operand& a, const Operand& b) { return multiply(a, b); }
inline Tensor operator/(const Operand& a, const Operand& b) { return divide(a, b); }

// The reverse of broadcasting `shape` to x's. Booleans and integers are summed in float64, and give int64.
Tensor sum_to(const View& x, const Dims& shape, const Context& context = {});

}  // namespace sumexp
