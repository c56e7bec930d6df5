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

// The items that are not None.
nb::object present(const nb::object& items) {
  nb::list found;
  for (const nb::handle item : items) {
    if (!item.is_none()) found.append(item);
  }
  return nb::tuple(found);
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
              const WithGil acquired;
              return call.share(vocabulary.attr("gather")(call.wrap(states)), "states");
            }};
  }

  Call& call_;
  std::vector<std::pair<nb::handle, const void*>> given_;
};

template <class Options>
struct Arguments {
  Arguments(Call& call, Options (*read_options)(Call&))
      : head(read_head(call)),
        target(call.array("target")),
        options(read_options(call)),
        is_training(call.has_next()),
        training(call, head) {}

  template <class Function>
  auto run_forward(Call& call, Function function) const {
    return call.run([&](const Context& context) { return function(head, target, options, training.wanted, context); });
  }

  // Returns only the wanted gradients.
  template <class Function, class... Grads>
  nb::object run_backward(Call& call, Function function, const Grads&... grads) const {
    return present(training.wrap(call.run([&](const Context& context) {
      return function(grads..., head, target, options, training.wanted, training.saved, context);
    })));
  }

  // In training, a result comes paired with what it saved.
  [[nodiscard]] nb::object paired(const nb::object& result, const HeadSaved& saved) const {
    return is_training ? nb::make_tuple(result, training.wrap(saved)) : result;
  }

  LinearHead head;
  View target;
  Options options;
  bool is_training;
  Training training;
};

const Kernel kCrossEntropy("linear_cross_entropy", [](Call& call) {
  const Arguments given(call, read_loss_options);
  const LinearLoss result = given.run_forward(call, linear_cross_entropy);
  return given.paired(call.wrap(result.loss), result.saved);
});

const Kernel kLogprobs("linear_token_logprobs", [](Call& call) {
  const Arguments given(call, read_logprob_options);
  const LinearLogprobs result = given.run_forward(call, linear_token_logprobs);
  return given.paired(wrap_logprobs(call, result), result.saved);
});

const Kernel kCrossEntropyBackward("linear_cross_entropy_backward", [](Call& call) {
  const View grad = call.array("grad");
  return Arguments(call, read_loss_options).run_backward(call, linear_cross_entropy_backward, grad);
});

const Kernel kLogprobsBackward("linear_token_logprobs_backward", [](Call& call) {
  const View grad = call.array("grad");
  const std::optional<View> entropy_grad = call.optional(&Call::array, "grad");
  return Arguments(call, read_logprob_options).run_backward(call, linear_token_logprobs_backward, grad, entropy_grad);
});

// For a traced graph, which cannot hide what it saves: the loss, and then the wanted gradients for an upstream of 1.
const Kernel kCrossEntropyWithGradients("linear_cross_entropy_with_gradients", [](Call& call) {
  call.rename("linear_cross_entropy");
  const Arguments given(call, read_loss_options);
  const LinearLoss result = given.run_forward(call, linear_cross_entropy);
  return present(nb::make_tuple(call.wrap(result.loss)) + given.training.wrap(result.saved.unit_gradients));
});

}  // namespace
}  // namespace sumexp::python
