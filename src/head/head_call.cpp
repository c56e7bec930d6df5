// The half of HeadCall that checks operands and chooses where gradients go.
#include "head/head_call.hpp"

#include <tuple>

#include "core/checks.hpp"
#include "core/explain.hpp"
#include "core/fail.hpp"
#include "rows/row_call.hpp"
#include "runtime/devices.hpp"
#include "sumexp/storage.hpp"
#include "tensor/map_call.hpp"

namespace sumexp {
namespace {

DType checked_dtype(const LinearHead& head, const View& target, bool takes_several) {
  const auto& [hidden, weight, bias, dtype, workspace_bytes, shard] = head;
  check_floating(hidden, "hidden");
  check_floating(weight, "weight");
  check_device(weight, hidden.device(), "weight");
  check_device(target, hidden.device(), "target");
  if (hidden.rank() == 0 || weight.rank() != 2 || weight.shape()[1] != hidden.shape()[hidden.rank() - 1]) {
    fail(ErrorKind::value, "hidden of shape ", hidden.shape(),
         " needs a weight of shape (classes, its last size), not ", weight.shape());
  }
  if (bias) {
    check_floating(*bias, "bias");
    check_device(*bias, hidden.device(), "bias");
    check_same_shape(*bias, {weight.shape()[0]}, "bias");
  }
  if (is_floating(target.dtype())) fail(ErrorKind::type, "target must be class indices, not ", target.dtype());
  Dims expected(std::span(hidden.shape().begin(), hidden.rank() - 1));
  if (takes_several && target.rank() == hidden.rank()) expected.push_back(target.shape()[target.rank() - 1]);
  check_same_shape(target, expected, "target");
  if (dtype && !is_floating(*dtype)) fail(ErrorKind::type, "dtype must be floating point, not ", *dtype);
  if (workspace_bytes <= 0) fail(ErrorKind::value, "workspace_bytes must be positive, not ", workspace_bytes);
  if (shard && (!shard->gather || shard->most_classes < weight.shape()[0])) {
    fail(ErrorKind::value, "a shard needs a gather function, and most_classes of at least ", weight.shape()[0]);
  }
  if (dtype) return *dtype;
  return bias && bias->dtype() == DType::float64 ? DType::float64 : promote(hidden.dtype(), weight.dtype());
}

Tensor as_matrix(const View& view, const Dims& shape, DType dtype, const Context& context) {
  if (view.dtype() == dtype) return reshape({view, nullptr}, shape, context);
  return reshape(dense_copy(view, View::c_strides(view.shape()), dtype, context), shape);
}

bool is_half(DType dtype) { return size_of(dtype) == 2; }

// Calls `visitor(gradient, operand)` for each gradient that is there.
template <class Visitor>
void for_each_gradient(HeadGradients& gradients, const LinearHead& head, Visitor&& visitor) {
  if (gradients.hidden) visitor(*gradients.hidden, head.hidden);
  if (gradients.weight) visitor(*gradients.weight, head.weight);
  if (gradients.bias) visitor(*gradients.bias, head.bias.value());
}

}  // namespace

HeadCall::HeadCall(const LinearHead& head, const View& target, const Context& context, bool takes_several)
    : head_(head),
      context_(context),
      dtype_(checked_dtype(head, target, takes_several)),
      logit_dtype_(head.bias && !head.dtype ? promote(dtype_, head.bias->dtype()) : dtype_),
      token_shape_(std::span(head.hidden.shape().begin(), head.hidden.rank() - 1)),
      target_shape_(target.shape()),
      hidden_(as_matrix(head.hidden, {token_shape_.product(), head.weight.shape()[1]}, dtype_, context)),
      weight_(as_matrix(head.weight, head.weight.shape(), dtype_, context)),
      shard_(head.shard.value_or(HeadShard{0, weight_.shape()[0], weight_.shape()[0], {}})) {}

DType HeadCall::accumulator() const { return accumulator_for(dtype_); }

Tensor HeadCall::flat(const View& view, const char* role) const {
  check_device(view, hidden_.device(), role);
  if (view.rank() == 0) return {view, nullptr};
  if (view.rank() != token_shape_.size()) check_same_shape(view, token_shape_, role);
  return reshape({view.restrided(token_shape_, map_operand(view, token_shape_, role).strides), nullptr}, {tokens()},
                 context_);
}

Tensor HeadCall::flat_targets(const View& view, const char* role) const {
  if (view.rank() == 0 || target_shape_ == token_shape_) return flat(view, role);
  check_device(view, hidden_.device(), role);
  if (view.rank() != target_shape_.size()) check_same_shape(view, target_shape_, role);
  return reshape({view.restrided(target_shape_, map_operand(view, target_shape_, role).strides), nullptr},
                 {tokens(), target_shape_[token_shape_.size()]}, context_);
}

Tensor HeadCall::new_values() const {
  return allocate(token_shape_, View::c_strides(token_shape_), accumulator(), hidden_.device(), context_);
}

std::int64_t HeadCall::early_bytes(const HeadWanted& wanted) const {
  if (dtype_ != DType::float16) return 0;
  const std::int64_t rows = (wanted.hidden && is_half(head_.hidden.dtype()) ? tokens() : 0) +
                            (wanted.weight && is_half(head_.weight.dtype()) ? shard_.most_classes : 0);
  return rows * hidden_.shape()[1] * size_of(DType::float32);
}

bool HeadCall::can_take_early(const HeadWanted& wanted) const {
  return early_bytes(wanted) <= head_.workspace_bytes / 2;
}

std::optional<Tensor> HeadCall::take_values(const HeadLoss& loss, bool keeps_states) {
  keeps_states_ = keeps_states;
  sweep(loss, {}, false, true);
  return states_;
}

HeadGradients HeadCall::take_early_gradients(const HeadLoss& loss, const HeadWanted& wanted) {
  return sweep(loss, wanted, true, true);
}

HeadGradients HeadCall::take_gradients(const HeadLoss& loss, const HeadWanted& wanted,
                                       const std::optional<Tensor>& states) {
  if (states && (states->rank() != 2 || states->shape()[0] != tokens())) {
    fail(ErrorKind::value, "saved states of shape ", states->shape(), " are not those of ", tokens(), " tokens");
  }
  states_ = states;
  has_states_ = states.has_value();
  HeadGradients gradients = sweep(loss, wanted, false, false);
  for_each_gradient(gradients, head_, [&](Tensor& gradient, const View& operand) {
    if (gradient.dtype() != operand.dtype()) gradient = astype(gradient, operand.dtype(), context_);
  });
  return gradients;
}

HeadGradients HeadCall::sweep(const HeadLoss& loss, const HeadWanted& wanted, bool is_early, bool with_values) {
  if (wanted.bias && !head_.bias) fail(ErrorKind::value, "there is no bias to take the gradient of");
  const auto dtype_for = [&](const View& operand) {
    const bool stays_half = operand.dtype() == dtype_ && !(is_early && dtype_ == DType::float16);
    return stays_half ? dtype_ : accumulator();
  };
  HeadGradients gradients;
  Sums sums;
  const Device device = hidden_.device();
  if (wanted.hidden) gradients.hidden = empty(head_.hidden.shape(), dtype_for(head_.hidden), device, context_);
  if (wanted.hidden) sums.hidden = reshape(*gradients.hidden, hidden_.shape());
  if (wanted.weight) sums.weight = gradients.weight = empty(weight_.shape(), dtype_for(head_.weight), device, context_);
  if (wanted.bias) sums.bias = gradients.bias = zeros({weight_.shape()[0]}, accumulator(), device, context_);

  const plan::HeadPlan plan = plan::plan_head({tokens(),
                                               shard_.most_classes,
                                               hidden_.shape()[1],
                                               size_of(dtype_) + (logit_dtype_ != dtype_ ? size_of(logit_dtype_) : 0),
                                               head_.workspace_bytes - (is_early ? early_bytes(wanted) : 0),
                                               {wanted.hidden, is_half(dtype_for(head_.hidden))},
                                               {wanted.weight, is_half(dtype_for(head_.weight))},
                                               has_states_});
  if (explains(context_, "linear head on ", device, ": ", plan)) {
    check_options(loss);
    return gradients;
  }
  keeps_states_ = keeps_states_ || plan.by_classes;
  if (plan.by_tokens) run_pass(loss, *plan.by_tokens, true, sums, with_values);
  if (plan.by_tokens) sums.bias.reset();
  if (plan.by_classes) run_pass(loss, *plan.by_classes, false, sums, false);
  return gradients;
}

// The loss checks its options when it gets a chunk. This one has every logit, and no memory of its own.
void HeadCall::check_options(const HeadLoss& loss) const {
  const std::size_t explained = context_.explanation->size();
  const View logits = hidden_.restrided({tokens(), weight_.shape()[0]}, {0, 0});
  std::ignore = loss.own_state({logits, Slice{0, tokens()}, Shard{shard_.first_class, shard_.classes}});
  context_.explanation->resize(explained);
}

HeadGradients scale_gradients(const HeadGradients& gradients, const View& factor, const LinearHead& head, bool converts,
                              const Context& context) {
  check_floating(factor, "grad");
  check_device(factor, head.hidden.device(), "grad");
  check_same_shape(factor, {}, "grad");
  HeadGradients scaled = gradients;
  for_each_gradient(scaled, head, [&](Tensor& gradient, const View& operand) {
    check_out(gradient, operand.shape(), gradient.dtype(), operand.device());
    const bool stays = !converts || gradient.dtype() == operand.dtype();
    const Tensor out = stays ? gradient : empty(operand.shape(), operand.dtype(), operand.device(), context);
    scale_elements(gradient, factor, out, context);
    gradient = out;
  });
  return scaled;
}

}  // namespace sumexp
