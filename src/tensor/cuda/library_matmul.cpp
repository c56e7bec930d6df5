#include "tensor/cuda/library_matmul.hpp"

#include <algorithm>

#include "core/layout.hpp"
#include "runtime/cuda/memory.hpp"
#include "tensor/cuda/cublas.hpp"
#include "tensor/cuda/map.hpp"

namespace sumexp::gpu {
namespace {

constexpr std::int64_t kMostAddresses = 1 << 18;  // of each operand, at a time
constexpr double kLongProduct = 4e9;              // multiply-adds that make a launch's cost negligible

// Copies the distinct matrices of `from` to `to`.
void copy_matrices(const MatrixOperand& from, const MatrixOperand& to, std::int64_t rows, std::int64_t columns,
                   const Dims& batch, Device device, const Context& context) {
  MapProblem copy{{}, {}, batch, {MapOperand{to, to.strides}, MapOperand{from, from.strides}}};
  for (int d = 0; d < batch.size(); ++d) {
    if (from.strides[d] == 0) copy.shape[d] = 1;
  }
  const auto add_dimension = [&](std::int64_t size, std::int64_t MatrixOperand::* stride) {
    copy.shape.push_back(size);
    copy.operands[0].strides.push_back(to.*stride);
    copy.operands[1].strides.push_back(from.*stride);
  };
  add_dimension(rows, &MatrixOperand::row_stride);
  add_dimension(columns, &MatrixOperand::column_stride);
  run_map(canonical_map(copy), device, context);
}

// Points `matrix` at new memory with aligned rows. What was broadcast stays so.
Tensor relocate(MatrixOperand& matrix, std::int64_t rows, std::int64_t columns, const Dims& batch, Device device,
                const Context& context) {
  matrix.column_stride = 1;
  matrix.row_stride = columns < 8 ? columns : round_up<std::int64_t>(columns, 8);
  std::int64_t size = round_up<std::int64_t>(rows * matrix.row_stride, 8);
  for (int d = 0; d < batch.size(); ++d) {
    if (matrix.strides[d] == 0) continue;
    matrix.strides[d] = size;
    size *= batch[d];
  }
  Tensor memory = scratch(size, matrix.dtype, device, context);
  matrix.data = memory.data();
  return memory;
}

// With a list of addresses, the library cannot see their alignment, and takes that of the pitch for granted.
bool is_aligned_as_its_pitch(const MatrixOperand& matrix, int pitch) {
  const int size = size_of(matrix.dtype);
  const int alignment = std::min(pitch & -pitch, 16 / size);
  const auto is_multiple = [&](std::int64_t value) { return value % alignment == 0; };
  return is_multiple(reinterpret_cast<std::intptr_t>(matrix.data) / size) &&
         std::all_of(matrix.strides.begin(), matrix.strides.end(), is_multiple);
}

bool needs_addresses(const MatmulProblem& problem) {
  return problem.batch.size() > 1 || std::min({problem.a.strides[0], problem.b.strides[0], problem.out.strides[0]}) < 0;
}

// Calls `visitor` with parts of the problem that have at most `length` of one batch dimension.
template <class Visitor>
void for_each_part(const MatmulProblem& problem, int dimension, std::int64_t length, Visitor&& visitor) {
  for (std::int64_t first = 0; first < problem.batch[dimension]; first += length) {
    MatmulProblem part = problem;
    part.batch[dimension] = std::min(length, problem.batch[dimension] - first);
    for (MatrixOperand* matrix : {&part.a, &part.b, &part.out}) {
      matrix->data =
          static_cast<std::byte*>(matrix->data) + first * matrix->strides[dimension] * size_of(matrix->dtype);
    }
    sort_and_merge(part.batch, std::array{&part.out.strides, &part.a.strides, &part.b.strides});
    visitor(part);
  }
}

void multiply_batch(const Cublas& cublas, const MatmulProblem& problem, Device device, const Context& context) {
  if (!needs_addresses(problem)) return cublas.multiply(problem);
  const auto multiply_part = [&](const MatmulProblem& part) { multiply_batch(cublas, part, device, context); };
  // The library's best kernels take only strides, so long products go by a loop over the shortest dimension.
  const std::int64_t count = problem.batch.product();
  const auto shortest =
      static_cast<int>(std::min_element(problem.batch.begin(), problem.batch.end()) - problem.batch.begin());
  const std::int64_t results_a_call = count / problem.batch[shortest] * problem.m * problem.n;
  const double work = static_cast<double>(results_a_call) * static_cast<double>(problem.k);
  if (work >= kLongProduct) return for_each_part(problem, shortest, 1, multiply_part);
  if (count > kMostAddresses) {
    const int last = problem.batch.size() - 1;
    return for_each_part(problem, last, std::max<std::int64_t>(kMostAddresses * problem.batch[last] / count, 1),
                         multiply_part);
  }
  const Tensor addresses = scratch(3 * count, DType::int64, device, context);
  list_addresses(problem, static_cast<void**>(addresses.data()), device, context);
  cublas.multiply(problem, static_cast<void**>(addresses.data()));
}

}  // namespace

void multiply_with_library(const MatmulProblem& given, Device device, const Context& context) {
  const auto out_layout = blas_layout(given.m, given.n, given.out.row_stride, given.out.column_stride);
  const MatmulProblem upright = out_layout && out_layout->is_transposed ? given.transposed() : given;
  MatmulProblem problem = upright;

  // An operand that the library cannot take passes through scratch memory.
  const auto stage = [&](MatrixOperand& matrix, std::int64_t rows, std::int64_t columns, bool is_read) {
    const auto layout = blas_layout(rows, columns, matrix.row_stride, matrix.column_stride);
    std::optional<Tensor> memory;
    if (layout && (!needs_addresses(upright) || is_aligned_as_its_pitch(matrix, layout->pitch))) return memory;
    const MatrixOperand original = matrix;
    memory = relocate(matrix, rows, columns, problem.batch, device, context);
    if (is_read) copy_matrices(original, matrix, rows, columns, problem.batch, device, context);
    return memory;
  };
  const auto a = stage(problem.a, problem.m, problem.k, true);
  const auto b = stage(problem.b, problem.k, problem.n, true);
  const auto out = stage(problem.out, problem.m, problem.n, problem.epilogue.accumulates);
  multiply_batch(Cublas(device, context), problem, device, context);
  if (out) copy_matrices(problem.out, upright.out, problem.m, problem.n, problem.batch, device, context);
}

}  // namespace sumexp::gpu
