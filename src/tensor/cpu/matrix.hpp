#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/layout.hpp"
#include "core/portable.hpp"
#include "runtime/cpu/targets.hpp"
#include "tensor/map_problem.hpp"

// Elementwise work and matmul cut arrays into tiles that fit the cache. A Matrix is one operand's part of a tile.
namespace sumexp::host {

inline constexpr int kShortestLine = 32;  // shorter lines are gathered, and handled as one

struct Extent {
  int x;
  int y;

  friend bool operator==(Extent, Extent) = default;
};

// x counts columns, and y rows or lines.
struct Matrix : Buffer {
  std::int64_t x_stride;
  std::int64_t y_stride;

  [[nodiscard]] SUMEXP_INLINE Matrix moved(std::int64_t offset) const {
    return {{static_cast<std::byte*>(data) + offset * size_of(dtype), dtype}, x_stride, y_stride};
  }
  [[nodiscard]] SUMEXP_INLINE Matrix from(std::int64_t x, std::int64_t y) const {
    return moved(x * x_stride + y * y_stride);
  }
  [[nodiscard]] SUMEXP_INLINE Matrix transposed() const { return {*this, y_stride, x_stride}; }
  // Whether vector loops can take it as it lies.
  [[nodiscard]] SUMEXP_INLINE bool has_long_lines(Extent extent) const {
    return x_stride == 1 && (extent.x >= kShortestLine || extent.y == 1 || y_stride == extent.x);
  }
  template <class T>
  [[nodiscard]] SUMEXP_INLINE T* line(std::int64_t y) const {
    return static_cast<T*>(data) + y * y_stride;
  }
};

inline Matrix dense_matrix(void* data, DType dtype, Extent extent) { return {{data, dtype}, 1, extent.x}; }

// The length of the fewest equal parts of about `most` that cover `size`, as a multiple that keeps vectors whole.
inline int even_part(std::int64_t size, std::int64_t most, std::int64_t multiple = 32) {
  return static_cast<int>(std::min(size, round_up(ceil_div(size, ceil_div(size, most)), multiple)));
}

// Copies between any layouts and dtypes.
void copy_matrix(const Matrix& from, const Matrix& to, Extent extent);

// clang-format off
SUMEXP_DECLARE_FOR_TARGETS(
    // Any layouts, one dtype.
    void move_matrix(const Matrix& from, const Matrix& to, Extent extent);
    // Adjacent elements. Returns false, having done nothing, for a pair of dtypes without vector instructions.
    bool convert_floats(Buffer from, Buffer to, int count);
    // The operands have an x_stride of 1, and the arithmetic's dtype or, for + - * /, all the same half. Comparisons
    // write bool. `b` may instead have an x_stride of 0, and then always has the arithmetic's dtype.
    void apply_to_matrices(BinaryOp op, Arithmetic arithmetic, const Matrix& a, const Matrix& b, const Matrix& out,
                         Extent extent);)
// clang-format on

}  // namespace sumexp::host
