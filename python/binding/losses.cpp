#include "binding/losses.hpp"

#include <nanobind/stl/string_view.h>

#include "binding/module.hpp"

namespace sumexp::python {
namespace {

Reduction read_reduction(Call& call) {
  const nb::handle given = call.next();
  std::string_view name;
  nb::try_cast(given, name);
  if (name == "mean") return Reduction::mean;
  if (name == "sum") return Reduction::sum;
  if (name == "none") return Reduction::none;
  call.fail(ErrorKind::value, "reduction must be 'mean', 'sum' or 'none', not ", nb::repr(given).c_str());
}

DivergenceOptions read_divergence_options(Call& call) {
  return {.axis = call.axis("axis"), .temperature = call.numbers("temperature")};
}

const Kernel kCrossEntropy("cross_entropy", [](Call& call) {
  const View logits = call.array("logits");
  const View target = call.array("target");
  const LossOptions options = read_loss_options(call);
  return call.wrap(call.run([&](const Context& context) { return cross_entropy(logits, target, options, context); }));
});

// The loss, the gradient for the upstream `grad`, where None means 1, and each row's loss. A further flag asks for a
// fourth result: the divisor if the targets gave it, or None.
const Kernel kCrossEntropyWithGradient("cross_entropy_with_gradient", [](Call& call) -> nb::object {
  call.rename("cross_entropy");
  const std::optional<View> grad = call.optional(&Call::array, "grad");
  const View logits = call.array("logits");
  const View target = call.array("target");
  const LossOptions options = read_loss_options(call);
  std::optional<Tensor> row_losses;
  const LossAndGradient both = call.run([&](const Context& context) {
    return cross_entropy_with_gradient(grad, logits, target, options, {.row_losses = &row_losses}, context);
  });
  nb::object results = nb::make_tuple(call.wrap(both.loss), call.wrap(both.gradient), call.wrap(row_losses.value()));
  if (!call.has_next() || !call.flag("with_divisor")) return results;
  return results + nb::make_tuple(both.divisor ? call.wrap(*both.divisor) : nb::none());
});

// Two more arguments may follow: a gradient from the kernel above, to correct in place, and the `grad` that it had.
const Kernel kCrossEntropyBackward("cross_entropy_backward", [](Call& call) {
  const View grad = call.array("grad");
  const View logits = call.array("logits");
  const View target = call.array("target");
  const LossOptions options = read_loss_options(call);
  const Destination destination =
      call.has_next() ? Destination{call.out("out"), true, call.numbers("unit")} : Destination{};
  const Tensor gradient = call.run([&](const Context& context) {
    return cross_entropy_backward(grad, logits, target, options, destination, context);
  });
  return destination.out ? call.written() : call.wrap(gradient);
});

const Kernel kTokenLogprobs("token_logprobs", [](Call& call) -> nb::object {
  const View logits = call.array("logits");
  const View target = call.array("target");
  const LogprobOptions options = read_logprob_options(call);
  const TokenLogprobs result =
      call.run([&](const Context& context) { return token_logprobs(logits, target, options, context); });
  return wrap_logprobs(call, result);
});

const Kernel kTokenLogprobsBackward("token_logprobs_backward", [](Call& call) {
  const View logp_grad = call.array("grad");
  const std::optional<View> entropy_grad = call.optional(&Call::array, "grad");
  const View logits = call.array("logits");
  const View target = call.array("target");
  const LogprobOptions options = read_logprob_options(call);
  return call.wrap(call.run([&](const Context& context) {
    return token_logprobs_backward(logp_grad, entropy_grad, logits, target, options, {}, context);
  }));
});

const Kernel kDivergence("kl_divergence", [](Call& call) {
  const View p = call.array("p_logits");
  const View q = call.array("q_logits");
  const DivergenceOptions options = read_divergence_options(call);
  return call.wrap(call.run([&](const Context& context) { return kl_divergence(p, q, options, context); }));
});

const Kernel kDivergenceBackward("kl_divergence_backward", [](Call& call) {
  const View grad = call.array("grad");
  const View p = call.array("p_logits");
  const View q = call.array("q_logits");
  const DivergenceOptions options = read_divergence_options(call);
  const Side side = call.flag("in_q") ? Side::q : Side::p;
  return call.wrap(
      call.run([&](const Context& context) { return kl_divergence_backward(grad, p, q, side, options, context); }));
});

}  // namespace

nb::object wrap_logprobs(Call& call, const TokenLogprobs& result) {
  if (!result.entropy) return call.wrap(result.logp);
  return nb::make_tuple(call.wrap(result.logp), call.wrap(*result.entropy));
}

LossOptions read_loss_options(Call& call) {
  return {.axis = call.axis("axis"),
          .class_weight = call.optional(&Call::array, "class_weight"),
          .ignore_index = call.integer("ignore_index"),
          .reduction = read_reduction(call),
          .normalizer = call.optional(&Call::numbers, "normalizer"),
          .label_smoothing = call.number("label_smoothing"),
          .z_loss = call.number("z_loss"),
          .temperature = call.numbers("temperature"),
          .softcap = call.optional(&Call::number, "softcap")};
}

LogprobOptions read_logprob_options(Call& call) {
  return {.axis = call.axis("axis"),
          .temperature = call.numbers("temperature"),
          .softcap = call.optional(&Call::number, "softcap"),
          .ignore_index = call.integer("ignore_index"),
          .return_entropy = call.flag("return_entropy")};
}

}  // namespace sumexp::python
