#include "tensor/matmul_call.hpp"

#include "core/broadcast.hpp"
#include "core/layout.hpp"
#include "runtime/devices.hpp"
#include "tensor/cpu/matmul.hpp"
#include "tensor/cuda/matmul.hpp"
#include "tensor/map_call.hpp"

namespace sumexp {
namespace {

Tensor converted(const View& view, DType dtype, const Context& context) {
  if (view.dtype() == dtype) return {view, nullptr};
  const View distinct = without_repeats(view, view.rank() - 2);
  return dense_copy(distinct, dense_strides(distinct.shape(), distinct.strides()), dtype, context);
}

MatrixOperand matrix_operand(const View& view, const Dims& batch) {
  const int rank = view.rank() - 2;
  Dims strides = Dims::filled(batch.size(), 0);
  for (int d = 0; d < rank; ++d) strides[d + batch.size() - rank] = view.shape()[d] == 1 ? 0 : view.strides()[d];
  return {buffer_of(view), view.strides()[rank], view.strides()[rank + 1], strides};
}

}  // namespace

void multiply_matrices(const View& a, const View& b, const View& out, const Context& context,
                       const Epilogue& epilogue) {
  check_available(out.device());
  if (out.size() == 0) return;
  if (a.size() == 0) return epilogue.accumulates ? void() : fill_with_zeros(out, context);
  const DType dtype = promote(a.dtype(), b.dtype());
  const Tensor left = converted(a, dtype, context);
  const Tensor right = converted(b, dtype, context);
  const int rank = out.rank() - 2;
  const Dims batch(std::span(out.shape().begin(), rank));
  const MatmulProblem problem = canonical_matmul({out.shape()[rank], out.shape()[rank + 1], a.shape()[a.rank() - 1],
                                                  batch, matrix_operand(left, batch), matrix_operand(right, batch),
                                                  matrix_operand(out, batch), epilogue});
  if constexpr (kHasCuda) {
    if (out.device().is_cuda()) return gpu::run_matmul(problem, out.device(), context);
  }
  host::run_matmul(problem, context);
}

}  // namespace sumexp
