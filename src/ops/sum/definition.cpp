#include "rows/row_call.hpp"
#include "table/operation.hpp"
#include "tensor/map_call.hpp"

namespace sumexp {
namespace {

using namespace table;

struct SumTo {
  static constexpr Traits kTraits{"sum_to"};
  View x = unset();
  Dims shape = {};

  void list(const Visitor& each) {
    each({"x", &x});
    each({"shape", &shape});
  }
  struct Checked {
    Dims axes;
    const Context& context;
  };
  Checked check(const Context& context) const {
    const int added = x.rank() - shape.size();
    Dims axes;
    for (int d = 0; d < x.rank() || added < 0; ++d) {
      if (added < 0 || (d >= added && shape[d - added] != x.shape()[d] && shape[d - added] != 1)) {
        fail(ErrorKind::value, "shape ", shape, " does not broadcast to ", x.shape());
      }
      if (x.shape()[d] != (d < added ? 1 : shape[d - added])) axes.push_back(d);
    }
    return {axes, context};
  }
  void infer(Results& results) const {
    ShapeRule rule(is_floating(x.dtype()) ? x.dtype() : DType::int64, x.device());
    for (int back = std::min(shape.size(), x.rank()); back > 0; --back) {
      rule.add({shape.end() - back, x.strides().end() - back, 1});
    }
    results.declare(rule);
  }
  void run(const Checked& checked, Results& results) const {
    const auto& [axes, context] = checked;
    View out = results[0];
    while (out.rank() < x.rank()) out = out.unsqueeze(0);
    if (axes.empty()) return copy_elements(x, out, context);
    if (is_floating(x.dtype())) return sum_rows(x, Axes(std::optional(axes)), out, context);
    const Tensor sums = like(out, DType::float64).allocate(context);
    sum_rows(x, Axes(std::optional(axes)), sums, context);
    copy_elements(sums, out, context);
  }
};

const Entries<SumTo> kEntries;

}  // namespace

Tensor sum_to(const View& x, const Dims& shape, const Context& context) { return call(SumTo{x, shape}, context)[0]; }

}  // namespace sumexp
