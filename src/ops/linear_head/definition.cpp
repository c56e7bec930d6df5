#include <cmath>

#include "core/checks.hpp"
#include "head/sweep.hpp"
#include "ops/cross_entropy/definition.hpp"
#include "ops/linear_head/chunk_losses.hpp"
#include "ops/token_logprobs/definition.hpp"
#include "sumexp/storage.hpp"

namespace sumexp {
namespace {

using namespace table;

constexpr std::array kOperands = {"hidden", "weight", "bias"};

// The arguments that all of a head's operations share. `Loss` is the definition of the loss over whole logits.
template <class Loss>
struct Head {
  LinearHead head{unset(), unset()};
  View target = unset();
  decltype(Loss::options) options = {};
  HeadWanted wanted = {};

  void list(const Visitor& each, int revision_of_wanted = kInternal) {
    each({"hidden", &head.hidden});
    each({"weight", &head.weight});
    each({"bias", &head.bias});
    each({"dtype", &head.dtype});
    each({"workspace_bytes", &head.workspace_bytes});
    each({"target", &target});
    Loss::list_options(each, options);
    each({"wants_hidden", &wanted.hidden, Role::plain, revision_of_wanted});
    each({"wants_weight", &wanted.weight, Role::plain, revision_of_wanted});
    each({"wants_bias", &wanted.bias, Role::plain, revision_of_wanted});
    each({"vocabulary", &head.shard, Role::shared, kInternal});
  }
  // `check_more` gets the loss over all logits, and its checked call.
  Context check(const Context& context, const std::function<void(const Loss&, ClassCall&)>& check_more = {}) const {
    Loss loss{check_head(head), target, options};
    if (is_floating(target.dtype())) fail(ErrorKind::type, "target must be class indices, not ", target.dtype());
    if (options.axis != -1 || options.shard || options.mask) {
      fail(ErrorKind::value, "the options' axis, shard and mask must stay unset");
    }
    if constexpr (requires { options.class_weight; }) {
      if (options.class_weight) fail(ErrorKind::value, "class_weight must stay unset");
    }
    if (wanted.bias && !head.bias) fail(ErrorKind::value, "there is no bias to take the gradient of");
    if (head.shard) loss.options.shard = Shard{head.shard->first_class, head.shard->classes};
    ClassCall call = loss.check(context, false);
    if (check_more) check_more(loss, call);
    return context;
  }

  [[nodiscard]] bool wants_any() const { return wanted.hidden || wanted.weight || wanted.bias; }
  [[nodiscard]] DType accumulator() const { return accumulator_for(product_dtype(head)); }
  // Calls `visitor(operand, gradient)` for each operand whose gradient is wanted.
  void for_each_wanted(HeadGradients&& gradients, const auto& visitor) const {
    if (wanted.hidden) visitor(head.hidden, gradients.hidden);
    if (wanted.weight) visitor(head.weight, gradients.weight);
    if (wanted.bias && head.bias) visitor(*head.bias, gradients.bias);
  }
};

std::array<std::pair<const char*, std::optional<Tensor>*>, 4> fields_of(HeadSaved& saved) {
  auto& [hidden, weight, bias] = saved.unit_gradients;
  return {{{"states", &saved.states}, {"early_hidden", &hidden}, {"early_weight", &weight}, {"early_bias", &bias}}};
}

void save(Results& results, HeadSaved saved) {
  for (const auto& [name, tensor] : fields_of(saved)) results.saved.push_back({name, *tensor});
}

HeadSaved saved_in(const Results& results) {
  HeadSaved saved;
  for (std::size_t i = 0; const auto& [name, tensor] : fields_of(saved)) *tensor = results.saved.at(i++).tensor;
  return saved;
}

// The losses write dense results.
Tensor dense_result(Results& results, int index, const Context& context) {
  return results[index].is_contiguous() ? results[index] : results.rule(index).allocate(context);
}

Tensor scalar(double value, const HeadOperands& head) {
  return add(zeros({}, DType::float64, head.hidden.device(), head.context), value, head.context);
}

// What the sum of the rows' losses is divided by, as a float64 scalar on the device.
Tensor divisor_of(const HeadOperands& head, const View& target, const LossOptions& options) {
  const Context& context = head.context;
  if (options.normalizer) {
    const View* array = options.normalizer->array();
    return array ? astype(array->restrided({}, {}), DType::float64, context)
                 : scalar(options.normalizer->number(), head);
  }
  if (options.reduction != Reduction::mean) return scalar(1, head);
  return sum_to(astype(not_equal(target, options.ignore_index, context), DType::float64, context), {}, context);
}

// Divided by the number of tokens, a float16 gradient of the logits would round to zero. So it is taken this much
// larger, which leaves room for temperatures in an array down to 1/200.
double float16_headroom(const LossOptions& options) {
  const double temperature = options.temperature.array() != nullptr ? 1 : options.temperature.number();
  return temperature > 0 ? std::exp2(8 + std::floor(std::log2(temperature))) : 1;
}

struct HeadLossCall : Head<CrossEntropy> {
  static constexpr Traits kTraits{"linear_cross_entropy", "linear_cross_entropy_backward", kOperands};

  void infer(Results& results) const {
    const bool is_reduced = options.reduction != Reduction::none;
    results.declare(is_reduced ? ShapeRule(accumulator(), head.hidden.device()) : c_ordered(target, accumulator()));
  }
  void run(const Context& context, Results& results) const {
    const HeadOperands operands(head, context);
    HeadCrossEntropy loss(operands, target, options);
    const bool is_reduced = options.reduction != Reduction::none;
    const Tensor divisor = divisor_of(operands, target, options);
    const Tensor rows = loss.losses.emplace(is_reduced ? c_ordered(target, accumulator()).allocate(context)
                                                       : dense_result(results, 0, context));
    const bool is_early = wants_any() && is_reduced && can_take_early(operands, wanted);
    const bool has_headroom = is_early && operands.dtype == DType::float16;
    const double headroom = float16_headroom(options);
    if (is_early) loss.upstream = has_headroom ? scalar(headroom, operands) : divide(1, divisor, context);
    Sweep sweep{true, is_early ? wanted : HeadWanted{}, {.all = {}, .are_kept = wants_any() && !is_early}};
    const HeadGradients early = sweep.run(operands, loss, results.context());
    if (has_headroom) {
      // With every target ignored, the gradients are zeros, and stay so.
      const Tensor factor = divide(1 / headroom, add(divisor, equal(divisor, 0, context), context), context);
      for_each_wanted(HeadGradients(early),
                      [&](const View&, const auto& sum) { scale_elements(*sum, factor, *sum, context); });
    }
    save(results, {is_early ? std::nullopt : sweep.states.all, early});
    if (!is_reduced) return results.deliver(0, rows);
    RowSettings scale;
    scale.divisor = buffer_of(divisor);
    scale.empty_is_zero = options.normalizer.has_value();
    sum_rows(rows, Axes::all(), results[0], context, scale);
  }
};

// For a traced graph, which cannot hide what it saves: the loss, and then the wanted gradients for an upstream of 1.
struct WithGradients : HeadLossCall {
  static constexpr Traits kTraits{.name = "linear_cross_entropy_with_gradients",
                                  .has_several_results = true,
                                  .name_in_errors = "linear_cross_entropy"};

  void list(const Visitor& each) { Head::list(each, 1); }
  Context check(const Context& context) const {
    if (options.reduction == Reduction::none || product_dtype(head) == DType::float16) {
      fail(ErrorKind::value, "gradients in the forward pass need a reduction, and products that are not float16");
    }
    return Head::check(context);
  }
  void infer(Results& results) const {
    HeadLossCall::infer(results);
    for_each_wanted({}, [&](const View& operand, const auto&) {
      const bool is_bias = head.bias && &operand == &*head.bias;
      results.declare(c_ordered(operand, is_bias ? accumulator() : sum_dtype(head, operand, true)));
    });
  }
  void run(const Context& context, Results& results) const {
    HeadLossCall::run(context, results);
    int index = 1;
    for_each_wanted(saved_in(results).unit_gradients,
                    [&](const View&, const auto& sum) { results.deliver(index++, *sum); });
  }
};

struct HeadLogprobsCall : Head<Logprobs> {
  static constexpr Traits kTraits{"linear_token_logprobs", "linear_token_logprobs_backward", kOperands, true};

  void infer(Results& results) const {
    results.declare(c_ordered(target, accumulator()));
    ShapeRule tokens = c_ordered(head.hidden, accumulator());
    tokens.rank = std::max(tokens.rank - 1, 0);
    if (options.return_entropy) results.declare(tokens);
  }
  void run(const Context& context, Results& results) const {
    const HeadOperands operands(head, context);
    HeadLogprobs loss(operands, target, options);
    loss.logp = dense_result(results, 0, context);
    loss.entropy = results.if_declared(1);
    Sweep sweep{true, {}, {.all = {}, .are_kept = wants_any()}};
    sweep.run(operands, loss, results.context());
    results.deliver(0, *loss.logp);
    save(results, {sweep.states.all, {}});
  }
};

// Its results are the wanted gradients.
template <class Loss>
struct Backward : Head<Loss> {
  View grad = unset();
  HeadSaved saved = {};

  void list(const Visitor& each) {
    Head<Loss>::list(each, 1);
    for (const auto& [name, tensor] : fields_of(saved)) each({name, tensor, Role::shared, kInternal});
  }
  void infer(Results& results) const {
    this->for_each_wanted(
        {}, [&](const View& operand, const auto&) { results.declare(c_ordered(operand, operand.dtype())); });
  }
  void sweep(const HeadOperands& operands, const HeadLoss& loss, Results& results) const {
    const std::optional<Tensor>& states = saved.states;
    if (states && (states->rank() != 2 || states->shape()[0] != operands.tokens())) {
      fail(ErrorKind::value, "saved states of shape ", states->shape(), " are not those of ", operands.tokens(),
           " tokens");
    }
    int index = 0;
    this->for_each_wanted(Sweep{false, this->wanted, {states}}.run(operands, loss, results.context()),
                          [&](const View&, const auto& sum) { results.deliver(index++, *sum); });
  }
};

struct LossBackward : Backward<CrossEntropy> {
  static constexpr Traits kTraits{.name = "linear_cross_entropy_backward", .has_several_results = true};

  void list(const Visitor& each) {
    each({"grad", &grad, Role::upstream});
    Backward::list(each);
  }
  Context check(const Context& context) const {
    return Head::check(context, [&](const CrossEntropy& loss, ClassCall& call) { loss.read_grad(call, grad); });
  }
  void run(const Context& context, Results& results) const {
    const HeadGradients& early = saved.unit_gradients;
    if (early.hidden || early.weight || early.bias) return scale_early(context, results);
    const HeadOperands operands(head, context);
    HeadCrossEntropy loss(operands, target, options);
    loss.upstream = divide(operands.flat(grad), divisor_of(operands, target, options), context);
    sweep(operands, loss, results);
  }
  // In place, where they have their operands' dtypes.
  void scale_early(const Context& context, Results& results) const {
    check_same_shape(grad, {}, "grad");
    int index = 0;
    for_each_wanted(HeadGradients(saved.unit_gradients), [&](const View& operand, const std::optional<Tensor>& sum) {
      if (!sum) fail(ErrorKind::value, "a wanted gradient was not wanted in the forward call that saved the others");
      check_out(*sum, operand.shape(), sum->dtype(), operand.device());
      if (sum->dtype() == operand.dtype()) results.deliver(index, *sum);
      scale_elements(*sum, grad, results[index++], context);
    });
  }
};

struct LogprobsBackward : Backward<Logprobs> {
  static constexpr Traits kTraits{.name = "linear_token_logprobs_backward", .has_several_results = true};
  std::optional<View> entropy_grad = {};

  void list(const Visitor& each) {
    each({"grad", &grad, Role::upstream});
    each({"entropy_grad", &entropy_grad, Role::upstream});
    Backward::list(each);
  }
  Context check(const Context& context) const {
    return Head::check(context,
                       [&](const Logprobs& loss, ClassCall& call) { loss.read_grads(call, grad, entropy_grad); });
  }
  void run(const Context& context, Results& results) const {
    const HeadOperands operands(head, context);
    HeadLogprobs loss(operands, target, options);
    loss.logp = operands.flat(grad, loss.per_token);
    if (entropy_grad) loss.entropy = operands.flat(*entropy_grad);
    sweep(operands, loss, results);
  }
};

const Entries<HeadLossCall, WithGradients, LossBackward, HeadLogprobsCall, LogprobsBackward> kEntries;

HeadGradients gradients_in(Results results, const HeadWanted& wanted) {
  int index = 0;
  const auto next = [&](bool is_wanted) { return is_wanted ? results.if_declared(index++) : std::nullopt; };
  return {next(wanted.hidden), next(wanted.weight), next(wanted.bias)};
}

}  // namespace

LinearLoss linear_cross_entropy(const LinearHead& head, const View& target, const LossOptions& options,
                                const HeadWanted& wanted, const Context& context) {
  Results results = call(HeadLossCall{{head, target, options, wanted}}, context);
  return {results[0], saved_in(results)};
}

HeadGradients linear_cross_entropy_backward(const View& grad, const LinearHead& head, const View& target,
                                            const LossOptions& options, const HeadWanted& wanted,
                                            const HeadSaved& saved, const Context& context) {
  return gradients_in(call(LossBackward{{{head, target, options, wanted}, grad, saved}}, context), wanted);
}

LinearLogprobs linear_token_logprobs(const LinearHead& head, const View& target, const LogprobOptions& options,
                                     const HeadWanted& wanted, const Context& context) {
  Results results = call(HeadLogprobsCall{{head, target, options, wanted}}, context);
  return {{results[0], results.if_declared(1)}, saved_in(results)};
}

HeadGradients linear_token_logprobs_backward(const View& logp_grad, const std::optional<View>& entropy_grad,
                                             const LinearHead& head, const View& target, const LogprobOptions& options,
                                             const HeadWanted& wanted, const HeadSaved& saved, const Context& context) {
  return gradients_in(
      call(LogprobsBackward{{{head, target, options, wanted}, logp_grad, saved}, entropy_grad}, context), wanted);
}

}  // namespace sumexp
