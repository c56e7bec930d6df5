#include "ops/cross_entropy/definition.hpp"

#include <cmath>

#include "core/checks.hpp"
#include "rows/row_ops.hpp"
#include "scores/reduction.hpp"

namespace sumexp {
namespace {

using namespace table;

RowOp op_for(const View& target, const LossOptions& options) {
  const bool is_soft = is_floating(target.dtype()) || options.label_smoothing != 0;
  if (!is_soft) return RowOp::cross_entropy;
  return options.mask ? RowOp::masked_soft_cross_entropy : RowOp::soft_cross_entropy;
}

void check_not_negative(double value, const char* name) {
  if (!(value >= 0 && std::isfinite(value)))
    fail(ErrorKind::value, name, " must be finite and not negative, not ", value);
}

void read_class_weight(ClassCall& call, const View& given) {
  if (given.dtype() == DType::float64) call.widen_for(DType::float64);
  check_same_shape(given, {call.settings().classes}, "class_weight");
  check_device(given, call.device(), "class_weight");
  const View& weight = call.floating(given);
  const std::int64_t stride = weight.strides()[0];
  call.settings().class_weight = buffer_of(weight);
  call.settings().class_weight_stride = stride;
  if (call.task().problem.op == RowOp::cross_entropy || weight.size() == 0) return;
  const View own = weight.restrided({}, {}, call.settings().first_class * stride);
  call.bind(kSecond, buffer_of(own), call.spread(Dims(), stride));
}

// Runs the pass over the logits. Returns the divisor of the mean, if the targets had to be counted for it.
std::optional<Tensor> run_pass(ClassCall& call, const CrossEntropy& loss) {
  std::optional<Tensor> divisor;
  if (loss.options.reduction == Reduction::mean && !loss.options.normalizer) divisor = divide_by_count(call);
  call.run();
  return divisor;
}

// The same, for the loss too. `rows` receives each row's, and is dense unless it is the loss itself.
std::optional<Tensor> run_to_loss(ClassCall& call, const CrossEntropy& loss, const View& rows, const View& result) {
  call.write_rows(kResult, rows);
  std::optional<Tensor> divisor = run_pass(call, loss);
  if (loss.options.reduction != Reduction::none) sum_losses(call, rows, result, loss.options.normalizer.has_value());
  return divisor;
}

struct Backward : CrossEntropy {
  static constexpr Traits kTraits{"cross_entropy_backward"};
  View grad = unset();
  std::optional<Numbers> unit = {};  // the result already holds the gradient for this upstream gradient

  void list(const Visitor& each) {
    each({"grad", &grad, Role::upstream});
    CrossEntropy::list(each);
    each({"unit", &unit, Role::shared, kInternal});
  }
  ClassCall check(const Context& context) const {
    ClassCall call = CrossEntropy::check(context);
    read_grad(call, grad);
    if (!unit) return call;
    call.settings().skip_if_unit_upstream = grad.rank() == 0;
    if (const View* array = unit->array()) {
      check_same_shape(*array, {}, "unit");
      call.read_upstream(kSecondUpstream, *array);
    } else {
      call.settings().unit_upstream = unit->number();
    }
    return call;
  }
  void infer(Results& results) const {
    if (unit && !results.is_given()) fail(ErrorKind::value, "holds_unit_gradient needs out");
    results.declare(like(logits, logits.dtype()));
  }
  void run(ClassCall& call, Results& results) const {
    call.write_places(kOut, results[0]);
    run_pass(call, *this);
  }
};

// The loss, the gradient, and each row's loss. It saves the divisor, if the targets gave one.
struct WithGradient : CrossEntropy {
  static constexpr Traits kTraits{
      .name = "cross_entropy_with_gradient", .has_several_results = true, .name_in_errors = "cross_entropy"};
  std::optional<View> grad = {};

  void list(const Visitor& each) {
    each({"grad", &grad, Role::upstream});
    CrossEntropy::list(each);
  }
  ClassCall check(const Context& context) const {
    ClassCall call = CrossEntropy::check(context);
    if (grad) read_grad(call, *grad);
    return call;
  }
  void infer(Results& results) const {
    CrossEntropy::infer(results);
    results.declare(like(logits, logits.dtype()));
    results.declare(rows_of(logits, options.axis, accumulator_for(logits.dtype())));
  }
  void run(ClassCall& call, Results& results) const {
    call.write_places(kOut, results[1]);
    const bool is_reduced = options.reduction != Reduction::none;
    const bool sums_wider = is_reduced && call.accumulator() != results.rule(2).dtype;
    const Tensor rows = sums_wider   ? rows_of(logits, options.axis, call.accumulator()).allocate(call.context())
                        : is_reduced ? results[2]
                                     : results[0];
    results.saved = {{"divisor", run_to_loss(call, *this, rows, results[0])}};
    if (sums_wider || !is_reduced) results.deliver(2, rows);
  }
};

constexpr Traits kState{.name = "cross_entropy_state", .is_internal = true, .name_in_errors = "cross_entropy"};
using State = StateOf<CrossEntropy, kState>;

const Entries<CrossEntropy, Backward, WithGradient, State> kEntries;

}  // namespace

void CrossEntropy::list_options(const Visitor& each, LossOptions& options) {
  each({"axis", &options.axis});
  each({"class_weight", &options.class_weight, Role::shared});
  each({"ignore_index", &options.ignore_index});
  each({"reduction", &options.reduction});
  each({"normalizer", &options.normalizer, Role::per_row});
  each({"label_smoothing", &options.label_smoothing});
  each({"z_loss", &options.z_loss});
  list_scaling(each, options);
}

void CrossEntropy::list(const Visitor& each) {
  each({"logits", &logits, Role::scores});
  each({"target", &target});
  list_options(each, options);
  each({"mask", &options.mask, Role::mask, 2});
  each({"shard", &options.shard, Role::shared, kInternal});
}

ClassCall CrossEntropy::check(const Context& context, bool needs_states) const {
  ClassCall call(op_for(target, options), logits, options, context);
  if (!(options.label_smoothing >= 0 && options.label_smoothing <= 1)) {
    fail(ErrorKind::value, "label_smoothing must be from 0 to 1, not ", options.label_smoothing);
  }
  check_not_negative(options.z_loss, "z_loss");
  call.settings().label_smoothing = options.label_smoothing;
  call.settings().z_loss = options.z_loss;
  if (is_floating(target.dtype())) {
    check_same_shape(target, logits.shape(), "target of probabilities");
    call.widen_for(target.dtype());
    call.read_places(kFirst, target, "target");
  } else {
    call.read_targets(target);
  }
  if (options.class_weight) read_class_weight(call, *options.class_weight);
  if (options.normalizer) read_normalizer(call, *options.normalizer, options.reduction);
  if (needs_states) call.read_shard_states(options.shard);
  return call;
}

void CrossEntropy::read_grad(ClassCall& call, const View& grad) const {
  if (options.reduction != Reduction::none) check_same_shape(grad, {}, "grad");
  call.read_upstream(kUpstream, grad);
}

void CrossEntropy::infer(Results& results) const {
  const Axes axes = options.reduction == Reduction::none ? Axes(options.axis) : Axes::all();
  results.declare(rows_of(logits, axes, accumulator_for(logits.dtype())));
}

void CrossEntropy::run(ClassCall& call, Results& results) const {
  const bool is_reduced = options.reduction != Reduction::none;
  run_to_loss(call, *this,
              is_reduced ? rows_of(logits, options.axis, call.accumulator()).allocate(call.context()) : results[0],
              results[0]);
}

int CrossEntropy::state_fields() const { return ops::state_fields(op_for(target, options)); }

void CrossEntropy::take_state(ClassCall& call, const View& state, bool /*merges*/) {
  call.write_rows(kStatesOut, state);
  call.run();
}

Tensor cross_entropy(const View& logits, const View& target, const LossOptions& options, const Context& context) {
  return call(CrossEntropy{logits, target, options}, context)[0];
}

Tensor cross_entropy_backward(const View& grad, const View& logits, const View& target, const LossOptions& options,
                              const Destination& destination, const Context& context) {
  Backward backward{{logits, target, options}, grad};
  if (destination.holds_unit_gradient) backward.unit = destination.unit;
  return call(backward, context, destination.out)[0];
}

LossAndGradient cross_entropy_with_gradient(const std::optional<View>& grad, const View& logits, const View& target,
                                            const LossOptions& options, const Destination& destination,
                                            const Context& context) {
  Results results = call(WithGradient{{logits, target, options}, grad}, context, destination.out, 1);
  if (destination.row_losses != nullptr) *destination.row_losses = results[2];
  return {results[0], results[1], results.saved[0].tensor};
}

Tensor cross_entropy_state(const View& logits, const View& target, const LossOptions& options, const Context& context) {
  return call(State{{logits, target, options}}, context)[0];
}

Tensor merge_cross_entropy_states(const View& logits, const View& target, const LossOptions& options,
                                  const Context& context) {
  return call(State{{logits, target, options}, true}, context)[0];
}

void cross_entropy(const View& logits, const View& target, const View& out, const LossOptions& options,
                   const Context& context) {
  call(CrossEntropy{logits, target, options}, context, out);
}

}  // namespace sumexp
