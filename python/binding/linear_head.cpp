// Each kernel takes the head, the target and the loss's options. Those for autograd then take what `Training` reads.
#include "sumexp/linear_head.hpp"

#include "binding/losses.hpp"
#include "binding/module.hpp"

namespace sumexp::python {
namespace {

LinearHead read_head(Call& call) {
  LinearHead head{.hidden = call.array("hidden"),
                  .weight = call.array("weight"),
                  .bias = call.optional(&Call::array, "bias"),
                  .dtype = call.optional(&Call::dtype, "dtype")};
  head.workspace_bytes = call.integer("workspace_bytes");
  return head;
}

// Which gradients are wanted, a sumexp._torch.shards.Vocabulary, and what a forward kernel returned for its backward
// form: the states and three gradients. Each of these groups may end the arguments.
class Training {
 public:
  Training(Call& call, LinearHead& head) : call_(call) {
    if (!call.has_next()) return;
    wanted = {call.flag("wanted"), call.flag("wanted"), call.flag("wanted")};
    if (!call.has_next()) return;
    if (const nb::handle vocabulary = call.next(); !vocabulary.is_none()) head.shard = read_shard(vocabulary);
    if (!call.has_next()) return;
    HeadGradients& early = saved.unit_gradients;
    for (std::optional<Tensor>* tensor : {&saved.states, &early.hidden, &early.weight, &early.bias}) {
      const nb::handle array = call.next();
      if (array.is_none()) continue;
      *tensor = call.share(array, "what was saved");
      given_.emplace_back(array, (*tensor)->owner().get());
    }
  }

  [[nodiscard]] nb::object wrap(const std::optional<Tensor>& tensor) const {
    if (!tensor) return nb::none();
    for (const auto& [array, owner] : given_) {
      if (tensor->owner().get() == owner) return nb::borrow(array);
    }
    return call_.wrap(*tensor);
  }
  [[nodiscard]] nb::object wrap(const HeadGradients& gradients) const {
    return nb::make_tuple(wrap(gradients.hidden), wrap(gradients.weight), wrap(gradients.bias));
  }
  [[nodiscard]] nb::object wrap(const HeadSaved& left) const {
    return nb::make_tuple(wrap(left.states)) + wrap(left.unit_gradients);
  }

  HeadWanted wanted;
  HeadSaved saved;

 private:
  [[nodiscard]] HeadShard read_shard(nb::handle vocabulary) const {
    const auto field = [&](const char* name) { return nb::cast<std::int64_t>(vocabulary.attr(name)); };
    return {field("first"), field("size"), field("widest"), [&call = call_, vocabulary](const Tensor& states) {
              const nb::gil_scoped_acquire acquired;
              return call.share(vocabulary.attr("gather")(call.wrap(states)), "states");
            }};
  }

  Call& call_;
  std::vector<std::pair<nb::handle, const void*>> given_;
};

// Given `wanted`, returns the result together with what it saved.
const Kernel kCrossEntropy("linear_cross_entropy", [](Call& call) -> nb::object {
  LinearHead head = read_head(call);
  const View target = call.array("target");
  const LossOptions options = read_loss_options(call);
  const bool is_training = call.has_next();
  const Training training(call, head);
  const LinearLoss result = call.run(
      [&](const Context& context) { return linear_cross_entropy(head, target, options, training.wanted, context); });
  return is_training ? nb::make_tuple(call.wrap(result.loss), training.wrap(result.saved)) : call.wrap(result.loss);
});

const Kernel kLogprobs("linear_token_logprobs", [](Call& call) -> nb::object {
  LinearHead head = read_head(call);
  const View target = call.array("target");
  const LogprobOptions options = read_logprob_options(call);
  const bool is_training = call.has_next();
  const Training training(call, head);
  const LinearLogprobs result = call.run(
      [&](const Context& context) { return linear_token_logprobs(head, target, options, training.wanted, context); });
  const nb::object values = wrap_logprobs(call, result);
  return is_training ? nb::make_tuple(values, training.wrap(result.saved)) : values;
});

// The backward kernels return only the wanted gradients.
nb::object present(const nb::object& gradients) {
  nb::list found;
  for (const nb::handle gradient : gradients) {
    if (!gradient.is_none()) found.append(gradient);
  }
  return nb::tuple(found);
}

const Kernel kCrossEntropyBackward("linear_cross_entropy_backward", [](Call& call) {
  const View grad = call.array("grad");
  LinearHead head = read_head(call);
  const View target = call.array("target");
  const LossOptions options = read_loss_options(call);
  const Training training(call, head);
  return present(training.wrap(call.run([&](const Context& context) {
    return linear_cross_entropy_backward(grad, head, target, options, training.wanted, training.saved, context);
  })));
});

const Kernel kLogprobsBackward("linear_token_logprobs_backward", [](Call& call) {
  const View grad = call.array("grad");
  const std::optional<View> entropy_grad = call.optional(&Call::array, "grad");
  LinearHead head = read_head(call);
  const View target = call.array("target");
  const LogprobOptions options = read_logprob_options(call);
  const Training training(call, head);
  return present(training.wrap(call.run([&](const Context& context) {
    return linear_token_logprobs_backward(grad, entropy_grad, head, target, options, training.wanted, training.saved,
                                          context);
  })));
});

// For a traced graph, which cannot hide what it saves: the loss, and then the wanted gradients for an upstream of 1.
const Kernel kCrossEntropyWithGradients("linear_cross_entropy_with_gradients", [](Call& call) {
  call.rename("linear_cross_entropy");
  LinearHead head = read_head(call);
  const View target = call.array("target");
  const LossOptions options = read_loss_options(call);
  const Training training(call, head);
  const LinearLoss result = call.run(
      [&](const Context& context) { return linear_cross_entropy(head, target, options, training.wanted, context); });
  return present(nb::make_tuple(call.wrap(result.loss)) + training.wrap(result.saved.unit_gradients));
});

}  // namespace
}  // namespace sumexp::python
