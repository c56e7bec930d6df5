#pragma once

#include <cstdint>
#include <iosfwd>
#include <string_view>
#include <type_traits>

#include "sumexp/half.hpp"

namespace sumexp {

enum class DType : std::uint8_t {
  float16,
  bfloat16,
  float32,
  float64,
  boolean,
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
  uint64,
};

constexpr bool is_floating(DType dtype) { return dtype <= DType::float64; }

// Calls `visitor(T{})` with the C++ type that stores `dtype`.
template <class Visitor>
constexpr decltype(auto) visit(DType dtype, Visitor&& visitor) {
  switch (dtype) {
    case DType::float16: return visitor(Float16{});
    case DType::bfloat16: return visitor(BFloat16{});
    case DType::float32: return visitor(float{});
    case DType::float64: return visitor(double{});
    case DType::boolean: return visitor(bool{});
    case DType::int8: return visitor(std::int8_t{});
    case DType::uint8: return visitor(std::uint8_t{});
    case DType::int16: return visitor(std::int16_t{});
    case DType::uint16: return visitor(std::uint16_t{});
    case DType::int32: return visitor(std::int32_t{});
    case DType::uint32: return visitor(std::uint32_t{});
    case DType::int64: return visitor(std::int64_t{});
    default: return visitor(std::uint64_t{});
  }
}

constexpr int size_of(DType dtype) {
  return visit(dtype, [](auto value) { return static_cast<int>(sizeof(value)); });
}

template <class T>
inline constexpr DType dtype_of = [] {
  auto dtype = DType::float16;
  while (!visit(dtype, [](auto value) { return std::is_same_v<decltype(value), std::remove_cv_t<T>>; })) {
    if (dtype == DType::uint64) throw "no dtype stores this type";
    dtype = static_cast<DType>(static_cast<int>(dtype) + 1);
  }
  return dtype;
}();

// NumPy's name for the dtype.
std::string_view name_of(DType dtype);
std::ostream& operator<<(std::ostream& stream, DType dtype);

}  // namespace sumexp
