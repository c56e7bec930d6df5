#include "ops/linear_head/head_call.hpp"

#include <cmath>

#include "core/checks.hpp"
#include "sumexp/storage.hpp"
#include "tensor/map_call.hpp"

namespace sumexp {
namespace {

using namespace table;

std::array<std::pair<const char*, std::optional<Tensor>*>, 7> fields_of(HeadSaved& saved) {
  HeadGradients& early = saved.unit_gradients;
  return {{{"states", &saved.states},
           {"tokens", &saved.tokens},
           {"kept_logits", &saved.logits},
           {"reference", &saved.reference},
           {"early_hidden", &early.hidden},
           {"early_weight", &early.weight},
           {"early_bias", &early.bias}}};
}

// Calls `visitor(operand, gradient)` for each of the head's operands whose gradient is wanted.
void for_each_wanted(const HeadCall& call, const HeadGradients& gradients, const auto& visitor) {
  if (call.wanted.hidden) visitor(call.head.hidden, gradients.hidden);
  if (call.wanted.weight) visitor(call.head.weight, gradients.weight);
  if (call.wanted.bias && call.head.bias) visitor(*call.head.bias, gradients.bias);
}

// In float64, on the device.
Tensor quotient(const Numbers& dividend, const Numbers& divisor, Device device, const Context& context) {
  if (dividend.array() == nullptr && divisor.array() == nullptr) {
    double value = dividend.number() / divisor.number();
    Tensor scalar = empty({}, DType::float64, device, context);
    fill(scalar, &value, context);
    return scalar;
  }
  return divide(operand_of(dividend), operand_of(divisor), context);
}

// Divided by the number of tokens, a float16 gradient of the logits would round to zero. So it is taken for this
// upstream gradient, which leaves it at most 256.
Numbers float16_headroom(const Numbers& temperature, const Context& context) {
  const View* array = temperature.array();
  if (array == nullptr) return std::exp2(8 + std::floor(std::log2(temperature.number())));
  return View(multiply(astype(array->restrided({}, {}), DType::float64, context), 256, context));
}

// With every token ignored the gradients are zeros, and must stay so.
Numbers unless_zero(const Numbers& divisor, const Context& context) {
  const View* array = divisor.array();
  if (array == nullptr) return divisor.number() == 0 ? 1 : divisor.number();
  return View(add(*array, equal(*array, 0, context), context));
}

// The losses write dense results.
Tensor dense_result(Results& results, int index, const Context& context) {
  return results[index].is_contiguous() ? results[index] : results.rule(index).allocate(context);
}

}  // namespace

void HeadCall::list_operands(const Visitor& each) {
  each({"hidden", &head.hidden});
  each({"weight", &head.weight});
  each({"bias", &head.bias});
  each({"dtype", &head.dtype});
  each({"workspace_bytes", &head.workspace_bytes});
}

void HeadCall::list_wanted(const Visitor& each, int revision) {
  each({"wants_hidden", &wanted.hidden, Role::plain, revision});
  each({"wants_weight", &wanted.weight, Role::plain, revision});
  each({"wants_bias", &wanted.bias, Role::plain, revision});
  each({"wants_temperature", &wanted.temperature, Role::plain, revision == kInternal ? kInternal : 2});
  each({"vocabulary", &head.shard, Role::shared, kInternal});
}

void HeadCall::list_saved(const Visitor& each) {
  for (const auto& [name, tensor] : fields_of(saved)) each({name, tensor, Role::shared, kInternal});
}

Numbers HeadCall::temperature_to_check() const {
  const View* array = temperature().array();
  if (array == nullptr) return temperature();
  return description(array->dtype(), array->shape(), array->strides(), array->device());
}

void HeadCall::check_wanted() const {
  if (wanted.bias && !head.bias) fail(ErrorKind::value, "there is no bias to take the gradient of");
}

// A token's upstream gradient commutes with its hidden gradient, but not with any sum over tokens.
bool HeadCall::commutes_with_upstream() const {
  return is_reduced() || (!wanted.weight && !wanted.bias && further_sizes().empty());
}

bool HeadCall::takes_early() const {
  const bool has_one_temperature = temperature().array() == nullptr || temperature().array()->size() == 1;
  const bool has_headroom = product_dtype(head) != DType::float16 || (has_one_temperature && has_bounded_gradient());
  return needs_matmul(wanted) && commutes_with_upstream() && has_headroom && can_take_early(head, wanted);
}

void HeadCall::check_early() const {
  if (!commutes_with_upstream() || (wanted.temperature && !is_reduced()) || product_dtype(head) == DType::float16) {
    fail(ErrorKind::value,
         "gradients in the forward pass need a reduction or a frozen head, and products that are not float16");
  }
}

ShapeRule HeadCall::rule_for_tokens(bool may_be_reduced) const {
  ShapeRule rule = c_ordered(head.hidden, accumulator());
  rule.rank = may_be_reduced && is_reduced() ? 0 : std::max(rule.rank - 1, 0);
  return rule;
}

void HeadCall::declare_gradients(Results& results, bool is_early) const {
  for_each_wanted(*this, {}, [&](const View& operand, const auto&) {
    const bool is_bias = head.bias && &operand == &*head.bias;
    const DType of_sum = is_bias ? accumulator() : sum_dtype(head, operand, true);
    results.declare(c_ordered(operand, is_early ? of_sum : operand.dtype()));
  });
  if (!wanted.temperature) return;
  const View* array = temperature().array();
  ShapeRule rule = c_ordered(array != nullptr ? *array : unset(), accumulator());
  rule.device = head.hidden.device();
  results.declare(rule);
}

KeptTokens HeadCall::kept_tokens(const Context& context) const {
  KeptTokens tokens(head.hidden, context, saved.states ? saved.tokens : std::nullopt);
  if (!saved.states) choose(tokens, shard_of(head).most_classes * head.weight.shape()[1]);
  return tokens;
}

// What the sum of the tokens' values is divided by. An array is a float64 scalar.
Numbers HeadCall::divisor(const KeptTokens& tokens) const {
  const auto [reduction, normalizer] = reducing();
  if (!normalizer) return reduction == Reduction::mean ? tokens.counted() : 1.0;
  const View* array = normalizer->array();
  return array != nullptr ? View(astype(array->restrided({}, {}), DType::float64, tokens.context())) : *normalizer;
}

Tensor HeadCall::temperature_gradient(const KeptTokens& tokens, HeadLoss& loss,
                                      const std::optional<Tensor>& states) const {
  const Context& context = tokens.context();
  const Tensor each = zeros(tokens.shape(), accumulator(), head.hidden.device(), context);
  if (tokens.count() > 0 && context.explanation == nullptr) {
    const Tensor kept = loss.temperature_gradient(states.value());
    tokens.is_packed() ? tokens.spread(kept, each) : copy_elements(kept, tokens.part_of(each), context);
  }
  return sum_to(each, temperature().array() != nullptr ? temperature().array()->shape() : Dims{}, context);
}

void HeadCall::run_forward(const Context& context, Results& results, bool gives_gradients) const {
  const Device device = head.hidden.device();
  const KeptTokens tokens = kept_tokens(context);
  const HeadOperands operands(head, tokens, context, teacher());
  const std::unique_ptr<HeadLoss> loss = loss_of(tokens);
  const Numbers divisor = this->divisor(tokens);
  const int gradients = gives_gradients ? wanted.hidden + wanted.weight + wanted.bias + wanted.temperature : 0;
  const bool has_entropy = results.count() - gradients == 2;
  const std::optional<Tensor> values = is_reduced() ? std::nullopt : std::optional(dense_result(results, 0, context));
  loss->values = values ? tokens.part_of(*values) : empty({tokens.count()}, accumulator(), device, context);
  if (has_entropy) loss->entropy = tokens.part_of(results[1]);

  const bool is_early = takes_early();
  const bool has_headroom = is_early && operands.dtype == DType::float16;
  const Numbers headroom = has_headroom ? float16_headroom(temperature(), context) : 1.0;
  if (is_early || gives_gradients) loss->upstream = quotient(headroom, has_headroom ? 1.0 : divisor, device, context);
  Sweep sweep{true, is_early ? wanted : HeadWanted{}, is_early ? HeadWanted{} : wanted,
              wanted.temperature || (has_entropy && is_early)};
  const HeadGradients early = sweep.run(operands, *loss, results.context());
  if (has_headroom) {
    const Tensor factor =
        quotient(View(quotient(1.0, headroom, device, context)), unless_zero(divisor, context), device, context);
    for_each_wanted(*this, early, [&](const View&, const auto& sum) { scale_elements(*sum, factor, *sum, context); });
  }
  sweep.saved.unit_gradients = early;
  for (const auto& [name, tensor] : fields_of(sweep.saved)) results.saved.push_back({name, *tensor});

  if (has_entropy) tokens.spread(loss->entropy.value(), results[1]);
  if (values) {
    tokens.spread(loss->values.value(), *values);
    results.deliver(0, *values);
  } else {
    RowSettings scale;
    if (divisor.array() != nullptr) scale.divisor = buffer_of(*divisor.array());
    if (divisor.array() == nullptr) scale.factor = 1 / divisor.number();
    scale.empty_is_zero = reducing().normalizer.has_value();
    sum_rows(loss->values.value(), Axes::all(), results[0], context, scale);
  }
  if (!gives_gradients) return;
  int index = results.count() - gradients;
  for_each_wanted(*this, early, [&](const View&, const auto& sum) { results.deliver(index++, *sum); });
  if (wanted.temperature) results.deliver(index, temperature_gradient(tokens, *loss, sweep.saved.states));
}

// In place, where they have their operands' dtypes.
void HeadCall::scale_early(const Context& context, Results& results) const {
  int index = 0;
  for_each_wanted(*this, saved.unit_gradients, [&](const View& operand, const std::optional<Tensor>& sum) {
    if (!sum) fail(ErrorKind::value, "a wanted gradient was not wanted in the forward call that saved the others");
    check_out(*sum, operand.shape(), sum->dtype(), operand.device());
    if (sum->dtype() == operand.dtype()) results.deliver(index, *sum);
    scale_elements(*sum, grad.rank() == 0 ? grad : grad.unsqueeze(grad.rank()), results[index++], context);
  });
}

void HeadCall::run_backward(const Context& context, Results& results) const {
  const HeadGradients& early = saved.unit_gradients;
  const bool is_early = (early.hidden || early.weight || early.bias) && !entropy_grad;
  if (is_early) scale_early(context, results);
  if (is_early && !wanted.temperature) return;

  const KeptTokens tokens = kept_tokens(context);
  const std::unique_ptr<HeadLoss> loss = loss_of(tokens);
  if (saved.states) check_same_shape(*saved.states, {tokens.count(), loss->state_fields()}, "the saved states");
  loss->upstream = is_reduced()
                       ? quotient(View(astype(grad, DType::float64, context)), divisor(tokens), grad.device(), context)
                       : tokens.take(grad, further_sizes());
  if (entropy_grad) loss->entropy_upstream = tokens.take(*entropy_grad);
  Sweep sweep{false, is_early ? HeadWanted{} : wanted, {}, wanted.temperature, saved};
  if (needs_matmul(sweep.wanted) || (wanted.temperature && !saved.states)) {
    const HeadGradients sums = sweep.run(HeadOperands(head, tokens, context, teacher()), *loss, results.context());
    int index = 0;
    if (!is_early) for_each_wanted(*this, sums, [&](const View&, const auto& sum) { results.deliver(index++, *sum); });
  }
  if (wanted.temperature) results.deliver(results.count() - 1, temperature_gradient(tokens, *loss, sweep.saved.states));
}

HeadSaved saved_in(const Results& results) {
  HeadSaved saved;
  for (std::size_t i = 0; const auto& [name, tensor] : fields_of(saved)) *tensor = results.saved.at(i++).tensor;
  return saved;
}

HeadGradients gradients_in(Results results, const HeadWanted& wanted) {
  int index = 0;
  const auto next = [&](bool is_wanted) { return is_wanted ? results.if_declared(index++) : std::nullopt; };
  return {next(wanted.hidden), next(wanted.weight), next(wanted.bias), next(wanted.temperature)};
}

}  // namespace sumexp
