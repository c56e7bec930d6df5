#include "ops/linear_head/head_call.hpp"
#include "ops/linear_head/token_losses.hpp"

namespace sumexp {
namespace {

using namespace table;

// `Loss` is the definition of the loss over whole logits, and `OverChunks` the same for a head.
template <class Loss, class OverChunks>
class TargetCall : public HeadCall {
 public:
  using Options = decltype(Loss::options);

  TargetCall() = default;
  TargetCall(const LinearHead& head, View target, Options options, const HeadWanted& wanted)
      : HeadCall(head, wanted), target_(std::move(target)), options_(std::move(options)) {}

 protected:
  void list_loss(const Visitor& each) {
    each({"target", &target_});
    Loss::list_options(each, options_);
  }
  [[nodiscard]] Loss over_all_logits() const {
    Loss loss{check_head(head), target_, options_};
    loss.options.temperature = temperature_to_check();
    if (is_floating(target_.dtype())) fail(ErrorKind::type, "target must be class indices, not ", target_.dtype());
    if (options_.axis != -1 || options_.shard || options_.mask) {
      fail(ErrorKind::value, "the options' axis, shard and mask must stay unset");
    }
    if (head.shard) loss.options.shard = Shard{head.shard->first_class, head.shard->classes};
    return loss;
  }

  [[nodiscard]] const Numbers& temperature() const override { return options_.temperature; }
  [[nodiscard]] Dims further_sizes() const override {
    return target_.rank() == head.hidden.rank() && target_.rank() > 0 ? Dims{target_.shape()[target_.rank() - 1]}
                                                                      : Dims{};
  }
  void choose(KeptTokens& tokens, std::int64_t work) const override {
    tokens.keep_marked(target_, options_.ignore_index, work);
  }
  [[nodiscard]] std::unique_ptr<HeadLoss> loss_of(const KeptTokens& tokens) const override {
    return std::make_unique<OverChunks>(tokens, shard_of(head), tokens.take_marks(target_), options_,
                                        wanted.temperature);
  }

  View target_ = unset();
  Options options_ = {};
};

class LossCall : public TargetCall<CrossEntropy, HeadCrossEntropy> {
 public:
  using TargetCall::TargetCall;

 protected:
  static constexpr bool kHasEntropy = false;

  void check_loss(const Context& context, bool with_grads) const {
    if (options_.class_weight) fail(ErrorKind::value, "class_weight must stay unset");
    const CrossEntropy loss = over_all_logits();
    ClassCall call = loss.check(context, false);
    if (with_grads) loss.read_grad(call, grad);
  }
  void infer_values(Results& results) const { results.declare(rule_for_tokens(true)); }
  [[nodiscard]] Reducing reducing() const override { return {options_.reduction, options_.normalizer}; }
};

class LogprobsCall : public TargetCall<Logprobs, HeadLogprobs> {
 public:
  using TargetCall::TargetCall;

 protected:
  static constexpr bool kHasEntropy = true;

  void check_loss(const Context& context, bool with_grads) const {
    const Logprobs loss = over_all_logits();
    ClassCall call = loss.check(context, false);
    if (with_grads) loss.read_grads(call, grad, entropy_grad);
  }
  void infer_values(Results& results) const {
    results.declare(c_ordered(target_, accumulator()));
    if (options_.return_entropy) results.declare(rule_for_tokens(false));
  }
};

constexpr Traits kLoss{"linear_cross_entropy", "linear_cross_entropy_backward", kLearned};
constexpr Traits kLossWithGradients{
    .name = "linear_cross_entropy_with_gradients", .has_several_results = true, .name_in_errors = kLoss.name};
constexpr Traits kLossBackward{.name = kLoss.backward, .has_several_results = true};
constexpr Traits kLogprobs{"linear_token_logprobs", "linear_token_logprobs_backward", kLearned, true};
constexpr Traits kLogprobsWithGradients{
    .name = "linear_token_logprobs_with_gradients", .has_several_results = true, .name_in_errors = kLogprobs.name};
constexpr Traits kLogprobsBackward{.name = kLogprobs.backward, .has_several_results = true};

using LossForward = HeadForward<LossCall, kLoss>;
using LossBackward = HeadBackward<LossCall, kLossBackward>;
using LogprobsForward = HeadForward<LogprobsCall, kLogprobs>;
using LogprobsBackward = HeadBackward<LogprobsCall, kLogprobsBackward>;

const Entries<LossForward, HeadWithGradients<LossCall, kLossWithGradients>, LossBackward, LogprobsForward,
              HeadWithGradients<LogprobsCall, kLogprobsWithGradients>, LogprobsBackward>
    kEntries;

}  // namespace

LinearLoss linear_cross_entropy(const LinearHead& head, const View& target, const LossOptions& options,
                                const HeadWanted& wanted, const Context& context) {
  Results results = call(LossForward(head, target, options, wanted), context);
  return {results[0], saved_in(results)};
}

HeadGradients linear_cross_entropy_backward(const View& grad, const LinearHead& head, const View& target,
                                            const LossOptions& options, const HeadWanted& wanted,
                                            const HeadSaved& saved, const Context& context) {
  return LossBackward(head, target, options, wanted).gradients(grad, saved, context);
}

LinearLogprobs linear_token_logprobs(const LinearHead& head, const View& target, const LogprobOptions& options,
                                     const HeadWanted& wanted, const Context& context) {
  Results results = call(LogprobsForward(head, target, options, wanted), context);
  return {{results[0], results.if_declared(1)}, saved_in(results)};
}

HeadGradients linear_token_logprobs_backward(const View& logp_grad, const std::optional<View>& entropy_grad,
                                             const LinearHead& head, const View& target, const LogprobOptions& options,
                                             const HeadWanted& wanted, const HeadSaved& saved, const Context& context) {
  LogprobsBackward backward(head, target, options, wanted);
  backward.entropy_grad = entropy_grad;
  return backward.gradients(logp_grad, saved, context);
}

}  // namespace sumexp
