#include "tensor/matmul_problem.hpp"

#include <array>
#include <limits>
#include <ostream>
#include <utility>

#include "core/layout.hpp"

namespace sumexp {
namespace {

// Turns a batch dimension into more rows of a and out, if b is broadcast over it and their strides allow that.
bool fold_into_rows(MatmulProblem& problem) {
  MatrixOperand& a = problem.a;
  MatrixOperand& out = problem.out;
  int best = -1;
  for (int d = 0; d < problem.batch.size(); ++d) {
    const bool runs_on = a.strides[d] == problem.m * a.row_stride && out.strides[d] == problem.m * out.row_stride;
    const bool folds = problem.b.strides[d] == 0 && a.strides[d] > 0 && (problem.m == 1 || runs_on);
    if (folds && (best < 0 || problem.batch[d] > problem.batch[best])) best = d;
  }
  if (best < 0) return false;
  if (problem.m == 1) {
    a.row_stride = a.strides[best];
    out.row_stride = out.strides[best];
  }
  problem.m *= problem.batch[best];
  for (Dims* dims : {&problem.batch, &a.strides, &problem.b.strides, &out.strides}) dims->erase(best);
  return true;
}

}  // namespace

MatmulProblem MatmulProblem::transposed() const {
  MatmulProblem problem = *this;
  std::swap(problem.m, problem.n);
  std::swap(problem.a, problem.b);
  for (MatrixOperand* matrix : {&problem.a, &problem.b, &problem.out}) {
    std::swap(matrix->row_stride, matrix->column_stride);
  }
  return problem;
}

std::ostream& operator<<(std::ostream& stream, const MatmulProblem& problem) {
  return stream << problem.batch.product() << " of " << Dims{problem.m, problem.k} << " @ "
                << Dims{problem.k, problem.n};
}

MatmulProblem canonical_matmul(MatmulProblem problem) {
  sort_and_merge(problem.batch, std::array{&problem.out.strides, &problem.a.strides, &problem.b.strides});
  if (problem.batch.empty()) return problem;
  for (int side = 0; side < 2; ++side) {
    // BLAS needs the result to keep a unit stride.
    while ((problem.n == 1 || problem.m > 1 || problem.out.column_stride == 1) && fold_into_rows(problem)) {
    }
    problem = problem.transposed();
  }
  return problem;
}

std::optional<BlasLayout> blas_layout(std::int64_t rows, std::int64_t columns, std::int64_t row_stride,
                                      std::int64_t column_stride) {
  for (const bool is_transposed : {false, true}) {
    const std::int64_t pitch = rows == 1 ? columns : row_stride;
    if ((column_stride == 1 || columns == 1) && pitch >= columns && pitch <= std::numeric_limits<int>::max()) {
      return BlasLayout{is_transposed, static_cast<int>(pitch)};
    }
    std::swap(rows, columns);
    std::swap(row_stride, column_stride);
  }
  return std::nullopt;
}

}  // namespace sumexp
