#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.hpp"
#include "runtime/cpu/targets.hpp"
#include "tensor/map_problem.hpp"

// Elementwise work and matmul take arrays apart into sheets: rectangles small enough for the cache.
namespace sumexp::host {

struct Extent {
  int x;
  int y;

  friend bool operator==(Extent, Extent) = default;
};

struct Sheet : Buffer {
  std::int64_t x_stride;
  std::int64_t y_stride;

  [[nodiscard]] SUMEXP_INLINE Sheet moved(std::int64_t offset) const {
    return {{static_cast<std::byte*>(data) + offset * size_of(dtype), dtype}, x_stride, y_stride};
  }
  [[nodiscard]] SUMEXP_INLINE Sheet from(std::int64_t x, std::int64_t y) const {
    return moved(x * x_stride + y * y_stride);
  }
  [[nodiscard]] SUMEXP_INLINE Sheet transposed() const { return {*this, y_stride, x_stride}; }
  template <class T>
  [[nodiscard]] SUMEXP_INLINE T* line(std::int64_t y) const {
    return static_cast<T*>(data) + y * y_stride;
  }
};

inline Sheet dense_sheet(void* data, DType dtype, Extent extent) { return {{data, dtype}, 1, extent.x}; }

// Copies between any layouts and dtypes.
void copy_sheet(const Sheet& from, const Sheet& to, Extent extent);

// clang-format off
SUMEXP_DECLARE_FOR_TARGETS(
    // Any layouts, one dtype.
    void move_sheet(const Sheet& from, const Sheet& to, Extent extent);
    // Adjacent elements. Returns false, having done nothing, for a pair of dtypes without vector instructions.
    bool convert_floats(Buffer from, Buffer to, int count);
    // Sheets with an x_stride of 1, but for a `b` that repeats one value along x. Comparisons write bool.
    // They have the dtype of the arithmetic, or for + - * / may all be one half, but for such a `b`.
    void apply_to_sheets(BinaryOp op, Arithmetic arithmetic, const Sheet& a, const Sheet& b, const Sheet& out,
                         Extent extent);)
// clang-format on

}  // namespace sumexp::host
