#include "core/checks.hpp"
#include "sumexp/storage.hpp"
#include "table/operation.hpp"
#include "tensor/map_call.hpp"

namespace sumexp {
namespace {

using namespace table;

struct Contiguous {
  static constexpr Traits kTraits{"contiguous"};
  View x = unset();

  void list(const Visitor& each) { each({"x", &x}); }
  void infer(Results& results) const {
    ShapeRule rule = c_ordered(x, x.dtype());
    rule.in_place = true;
    results.declare(rule);
  }
  void run(const Context& context, Results& results) const { copy_elements(x, results[0], context); }
};

struct AsType : Contiguous {
  static constexpr Traits kTraits{"astype"};
  DType dtype = DType::float32;

  void list(const Visitor& each) {
    Contiguous::list(each);
    each({"dtype", &dtype});
  }
  void infer(Results& results) const { results.declare(like(x, dtype)); }
};

// Finishes a gradient that a forward pass wrote for another upstream gradient.
struct ScaleGradient {
  static constexpr Traits kTraits{.name = "scale_gradient", .is_internal = true};
  View gradient = unset();
  View factor = unset();

  void list(const Visitor& each) {
    each({"gradient", &gradient});
    each({"grad", &factor, Role::upstream});
  }
  Context check(const Context& context) const {
    check_device(factor, gradient.device(), "grad");
    check_same_shape(factor, {}, "grad");
    return context;
  }
  void infer(Results& results) const { results.declare(like(gradient, gradient.dtype())); }
  void run(const Context& context, Results& results) const { scale_elements(gradient, factor, results[0], context); }
};

const Entries<Contiguous, AsType, ScaleGradient> kEntries;

}  // namespace

Tensor contiguous(const View& x, const Context& context) { return call(Contiguous{x}, context)[0]; }
Tensor astype(const View& x, DType dtype, const Context& context) { return call(AsType{{x}, dtype}, context)[0]; }

}  // namespace sumexp
