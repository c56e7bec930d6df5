#include <algorithm>
#include <utility>

#include "sumexp/elementwise.hpp"

namespace sumexp {

DType promote(DType a, DType b) {
  if (a == b || b == DType::boolean) return a;
  if (a == DType::boolean) return b;
  if (a > b) std::swap(a, b);  // floats come first, then integers by size, the signed before the unsigned
  if (is_floating(b)) return std::max(b, DType::float32);
  if (is_floating(a)) return size_of(a) > size_of(b) ? a : size_of(b) == 2 ? DType::float32 : DType::float64;

  const auto is_signed = [](DType dtype) { return visit(dtype, []<class T>(T) { return std::is_signed_v<T>; }); };
  if (is_signed(b) || !is_signed(a)) return b;
  return b == DType::uint64 ? DType::float64 : static_cast<DType>(static_cast<int>(b) + 1);
}

}  // namespace sumexp
