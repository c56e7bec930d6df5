#include "sumexp/matmul.hpp"

#include "core/broadcast.hpp"
#include "core/checks.hpp"
#include "core/fail.hpp"
#include "sumexp/storage.hpp"
#include "table/operation.hpp"
#include "tensor/map_call.hpp"
#include "tensor/matmul_call.hpp"

namespace sumexp {
namespace {

using namespace table;

// Checked operands, with vectors turned into matrices.
struct Factors {
  Factors(const View& first, const View& second, const Context& context)
      : context(context),
        a(first),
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

  const Context& context;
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

struct Matmul {
  static constexpr Traits kTraits{"matmul", "matmul_backward", {"a", "b"}};
  View a = unset();
  View b = unset();

  void list(const Visitor& each) {
    each({"a", &a});
    each({"b", &b});
  }
  Factors check(const Context& context) const { return {a, b, context}; }
  void infer(Results& results) const {
    ShapeRule rule(promote(a.dtype(), b.dtype()), a.device());
    rule.in_place = true;
    rule.add_broadcast(&a, &b, 2);
    if (a.rank() > 1) rule.add(a, a.rank() - 2, true);
    if (b.rank() > 1) rule.add(b, b.rank() - 1, true);
    results.declare(rule);
  }
  void run(const Factors& factors, Results& results) const {
    const bool is_in_place = results[0].data() == a.data() || results[0].data() == b.data();
    const Tensor out = is_in_place ? results.rule(0).allocate(factors.context) : results[0];
    multiply_matrices(factors.a, factors.b, factors.as_matrices(out), factors.context);
    if (is_in_place) results.deliver(0, out);
  }
};

struct MatmulBackward : Matmul {
  static constexpr Traits kTraits{"matmul_backward"};
  View grad = unset();
  bool in_b = false;

  [[nodiscard]] const View& operand() const { return in_b ? b : a; }

  void list(const Visitor& each) {
    each({"grad", &grad, Role::upstream});
    Matmul::list(each);
    each({"in_b", &in_b, Role::picks_second});
  }
  Factors check(const Context& context) const {
    Factors factors = Matmul::check(context);
    check_device(grad, a.device(), "grad");
    check_floating(grad, "grad");
    check_same_shape(grad, factors.shape, "grad");
    check_floating(operand(), "an operand that gets a gradient");
    return factors;
  }
  void infer(Results& results) const { results.declare(c_ordered(operand(), operand().dtype())); }
  void run(const Factors& factors, Results& results) const {
    const View upstream = factors.as_matrices(grad);
    const View left = in_b ? factors.a.transpose() : upstream;
    const View right = in_b ? upstream : factors.b.transpose();
    const Tensor gradient = c_ordered(operand(), promote(left.dtype(), right.dtype())).allocate(factors.context);
    multiply_and_sum(left, right, reshape(gradient, (in_b ? factors.b : factors.a).shape()), factors.context);
    results.deliver(0, gradient);
  }
};

const Entries<Matmul, MatmulBackward> kEntries;

}  // namespace

Tensor matmul(const View& a, const View& b, const Context& context) { return call(Matmul{a, b}, context)[0]; }
void matmul(const View& a, const View& b, const View& out, const Context& context) { call(Matmul{a, b}, context, out); }

MatmulGradients matmul_backward(const View& grad, const View& a, const View& b, const MatmulWanted& wanted,
                                const Context& context) {
  MatmulGradients gradients;
  if (wanted.a) gradients.a = call(MatmulBackward{{a, b}, grad, false}, context)[0];
  if (wanted.b) gradients.b = call(MatmulBackward{{a, b}, grad, true}, context)[0];
  return gradients;
}

}  // namespace sumexp
