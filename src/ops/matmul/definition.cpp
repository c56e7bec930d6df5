#include "sumexp/matmul.hpp"

#include "core/broadcast.hpp"
#include "core/checks.hpp"
#include "core/fail.hpp"
#include "runtime/devices.hpp"
#include "sumexp/storage.hpp"
#include "tensor/map_call.hpp"
#include "tensor/matmul_call.hpp"

namespace sumexp {
namespace {

// Checked operands, with vectors turned into matrices.
struct Factors {
  Factors(const View& first, const View& second)
      : a(first),
        b(second),
        dtype(promote(first.dtype(), second.dtype())),
        has_rows(a.rank() > 1),
        has_columns(b.rank() > 1) {
    const auto refuse = [&](ErrorKind kind, const auto&... reason) {
      fail(kind, "a of shape ", first.shape(), " and b of shape ", second.shape(), reason...);
    };
    if (a.device() != b.device()) refuse(ErrorKind::value, " are on ", a.device(), " and ", b.device());
    if (!is_floating(dtype)) refuse(ErrorKind::type, " are ", a.dtype(), " and ", b.dtype(), ", not floating point");
    if (a.rank() == 0 || b.rank() == 0) refuse(ErrorKind::value, " must each have a dimension");
    if (!has_rows) a = a.unsqueeze(0);
    if (!has_columns) b = b.unsqueeze(1);
    if (a.shape()[a.rank() - 1] != b.shape()[b.rank() - 2]) refuse(ErrorKind::value, " differ in their inner size");
    shape = broadcast_shapes(a.shape(), b.shape(), 2);
    if (has_rows) shape.push_back(a.shape()[a.rank() - 2]);
    if (has_columns) shape.push_back(b.shape()[b.rank() - 1]);
  }

  // An array of the result's shape, with the dimensions that vectors lack.
  [[nodiscard]] View as_matrices(View result) const {
    if (!has_columns) result = result.unsqueeze(-1);
    return has_rows ? result : result.unsqueeze(-2);
  }

  View a;
  View b;
  DType dtype;
  bool has_rows;
  bool has_columns;
  Dims shape;  // of the result
};

// left @ right, summed over the batch dimensions that `out` lacks. They join the inner dimension, so that the product
// is never larger than `out`.
void multiply_and_sum(View left, View right, View out, const Context& context) {
  const int rank = std::max(left.rank(), right.rank());
  for (View* view : {&left, &right, &out}) {
    while (view->rank() < rank) *view = view->unsqueeze(0);
  }
  Dims summed;
  Dims order;
  for (int d = 0; d < rank - 2; ++d) (out.shape()[d] == 1 ? summed : order).push_back(d);
  // Gives (kept dimensions, `outer`, summed dimensions with `inner`).
  const auto joined = [&](const View& view, int outer, int inner) {
    Dims axes = order;
    axes.push_back(outer);
    Dims shape;
    for (const std::int64_t axis : axes) shape.push_back(view.shape()[static_cast<int>(axis)]);
    std::int64_t length = view.shape()[inner];
    for (const std::int64_t axis : summed) {
      axes.push_back(axis);
      length *= view.shape()[static_cast<int>(axis)];
    }
    axes.push_back(inner);
    shape.push_back(length);
    return reshape(Tensor(view.permute(axes), nullptr), shape, context);
  };
  multiply_matrices(joined(left, rank - 2, rank - 1), joined(right, rank - 1, rank - 2).transpose(),
                    joined(out, rank - 2, rank - 1), context);
}

// The gradient of `operand`, which is `matrices` in the product.
Tensor gradient_of(const View& operand, const View& matrices, const View& left, const View& right,
                   const Context& context) {
  check_floating(operand, "an operand that gets a gradient");
  const Dims strides = View::c_strides(operand.shape());
  Tensor gradient = allocate(operand.shape(), strides, promote(left.dtype(), right.dtype()), operand.device(), context);
  multiply_and_sum(left, right, reshape(gradient, matrices.shape()), context);
  return gradient.dtype() == operand.dtype() ? gradient : dense_copy(gradient, strides, operand.dtype(), context);
}

}  // namespace

Tensor matmul(const View& a, const View& b, const Context& context) {
  return named("matmul", [&] {
    const Factors factors(a, b);
    Tensor result = allocate(factors.shape, View::c_strides(factors.shape), factors.dtype, a.device(), context);
    multiply_matrices(factors.a, factors.b, factors.as_matrices(result), context);
    return result;
  });
}

void matmul(const View& a, const View& b, const View& out, const Context& context) {
  named("matmul", [&] {
    const Factors factors(a, b);
    check_out(out, factors.shape, factors.dtype, a.device());
    check_apart(out, a, "a", true);
    check_apart(out, b, "b", true);
    if (out.data() == a.data() || out.data() == b.data()) return copy_elements(matmul(a, b, context), out, context);
    multiply_matrices(factors.a, factors.b, factors.as_matrices(out), context);
  });
}

MatmulGradients matmul_backward(const View& grad, const View& a, const View& b, const MatmulWanted& wanted,
                                const Context& context) {
  return named("matmul_backward", [&] {
    const Factors factors(a, b);
    check_device(grad, a.device(), "grad");
    check_floating(grad, "grad");
    check_same_shape(grad, factors.shape, "grad");
    const View upstream = factors.as_matrices(grad);
    MatmulGradients gradients;
    if (wanted.a) gradients.a = gradient_of(a, factors.a, upstream, factors.b.transpose(), context);
    if (wanted.b) gradients.b = gradient_of(b, factors.b, factors.a.transpose(), upstream, context);
    return gradients;
  });
}

}  // namespace sumexp
