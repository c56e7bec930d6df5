#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "core/buffer.hpp"
#include "sumexp/dims.hpp"

namespace sumexp {

struct MatrixOperand : Buffer {
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  Dims strides;  // over the batch

  // Whether every matrix of the batch starts at a multiple of so many elements.
  [[nodiscard]] bool is_aligned(int elements) const {
    return reinterpret_cast<std::uintptr_t>(data) / size_of(dtype) % elements == 0 &&
           std::ranges::all_of(strides, [=](std::int64_t stride) { return stride % elements == 0; });
  }
};

// What becomes of a product: out = scale * a @ b, plus out's old value if it accumulates.
struct Epilogue {
  double scale = 1;
  bool accumulates = false;
};

// A checked product of m x k and k x n matrices in canonical form: no size is zero, a and b have one floating dtype,
// and `out` has the same, or float32 for halves.
struct MatmulProblem {
  std::int64_t m = 1;
  std::int64_t n = 1;
  std::int64_t k = 1;
  Dims batch;  // sorted and merged, the innermost first
  MatrixOperand a;
  MatrixOperand b;
  MatrixOperand out;
  Epilogue epilogue;

  // The same products, as the transposed b times the transposed a.
  [[nodiscard]] MatmulProblem transposed() const;
};

std::ostream& operator<<(std::ostream& stream, const MatmulProblem& problem);

// Merges the batch, and folds the dimensions over which one operand is broadcast into the other's rows or columns.
MatmulProblem canonical_matmul(MatmulProblem problem);

// How BLAS reads a matrix: by rows that lie `pitch` apart or, if transposed, by columns.
struct BlasLayout {
  bool is_transposed;
  int pitch;
};

// None for the strides that BLAS cannot take.
std::optional<BlasLayout> blas_layout(std::int64_t rows, std::int64_t columns, std::int64_t row_stride,
                                      std::int64_t column_stride);

}  // namespace sumexp
