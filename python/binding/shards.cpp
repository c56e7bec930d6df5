// The losses over a slice of the vocabulary. Each kernel takes the arguments of its unsharded form, and then the shard.
#include "binding/losses.hpp"
#include "binding/module.hpp"

namespace sumexp::python {
namespace {

template <class Options>
struct Operands {
  Operands(Call& call, const char* name, Options (*read_options)(Call&))
      : logits((call.rename(name), call.array("logits"))), target(call.array("target")), options(read_options(call)) {
    options.shard = Shard{call.integer("first_class"), call.integer("classes"), call.optional(&Call::array, "states")};
  }

  View logits;
  View target;
  Options options;
};

// Without the shards' states, these two give this shard's own.
const Kernel kCrossEntropy("sharded_cross_entropy", [](Call& call) {
  const Operands given(call, "cross_entropy", read_loss_options);
  const auto function = given.options.shard.value().states ? cross_entropy : cross_entropy_state;
  return call.wrap(
      call.run([&](const Context& context) { return function(given.logits, given.target, given.options, context); }));
});

const Kernel kTokenLogprobs("sharded_token_logprobs", [](Call& call) {
  const Operands given(call, "token_logprobs", read_logprob_options);
  return wrap_logprobs(call, call.run([&](const Context& context) -> TokenLogprobs {
    if (given.options.shard.value().states) return token_logprobs(given.logits, given.target, given.options, context);
    return {token_logprobs_state(given.logits, given.target, given.options, context), {}};
  }));
});

const Kernel kCrossEntropyBackward("sharded_cross_entropy_backward", [](Call& call) {
  const View grad = call.array("grad");
  const Operands given(call, "cross_entropy_backward", read_loss_options);
  return call.wrap(call.run([&](const Context& context) {
    return cross_entropy_backward(grad, given.logits, given.target, given.options, {}, context);
  }));
});

const Kernel kTokenLogprobsBackward("sharded_token_logprobs_backward", [](Call& call) {
  const View grad = call.array("grad");
  const std::optional<View> entropy_grad = call.optional(&Call::array, "grad");
  const Operands given(call, "token_logprobs_backward", read_logprob_options);
  return call.wrap(call.run([&](const Context& context) {
    return token_logprobs_backward(grad, entropy_grad, given.logits, given.target, given.options, {}, context);
  }));
});

}  // namespace
}  // namespace sumexp::python
