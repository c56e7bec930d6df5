#pragma once

#include "head/pass.hpp"
#include "tensor/map_call.hpp"

// The losses that a head takes from each chunk of its logits.
namespace sumexp {

// A loss's inputs and results that have one value for each token, and their parts for a chunk.
template <class Options>
class TokenLoss : public HeadLoss {
 public:
  TokenLoss(const HeadOperands& head, const View& target, const Options& options)
      : per_token(std::span(target.shape().begin() + head.token_shape.size(), target.shape().end())),
        context_(head.context),
        target_(head.flat(target, per_token)),
        options_(options) {
    if (target_.rank() == 0) target_ = target_.unsqueeze(0);
    if (const View* array = options.temperature.array()) temperature_ = head.flat(*array);
  }

  Dims per_token;  // the number of targets, if there are several

 protected:
  static View part(const View& values, const HeadChunk& chunk) {
    return values.rank() == 0 ? values : values.slice(0, chunk.rows);
  }
  [[nodiscard]] View target(const HeadChunk& chunk) const { return part(target_, chunk); }
  [[nodiscard]] Options options(const HeadChunk& chunk) const {
    Options options = options_;
    if (temperature_) options.temperature = part(*temperature_, chunk);
    options.shard = chunk.shard;
    return options;
  }
  // `results` are dense.
  void keep(const View& values, const View& results, const HeadChunk& chunk) const {
    const Dims shape = values.rank() == 2 ? target_.shape() : Dims{results.size()};
    copy_elements(values, part(results.restrided(shape, View::c_strides(shape)), chunk), context_);
  }

  const Context& context_;

 private:
  Tensor target_;
  std::optional<Tensor> temperature_;
  Options options_;
};

inline LossOptions for_each_row(LossOptions options) {
  options.reduction = Reduction::none;
  options.normalizer.reset();
  return options;
}

struct HeadCrossEntropy : TokenLoss<LossOptions> {
  HeadCrossEntropy(const HeadOperands& head, const View& target, const LossOptions& options)
      : TokenLoss(head, target, for_each_row(options)) {}

  [[nodiscard]] Tensor own_state(const HeadChunk& chunk) const override {
    return cross_entropy_state(chunk.logits, target(chunk), options(chunk), context_);
  }
  [[nodiscard]] Tensor merged_state(const HeadChunk& chunk) const override {
    return merge_cross_entropy_states(chunk.logits, target(chunk), options(chunk), context_);
  }
  void finish(const HeadChunk& chunk, bool with_values, bool with_gradient) const override {
    const View& logits = chunk.logits;
    if (!with_gradient) {
      if (with_values) keep(cross_entropy(logits, target(chunk), options(chunk), context_), losses.value(), chunk);
      return;
    }
    const LossAndGradient both = cross_entropy_with_gradient(part(upstream.value(), chunk), logits, target(chunk),
                                                             options(chunk), {logits}, context_);
    if (with_values) keep(both.loss, losses.value(), chunk);
  }

  std::optional<Tensor> upstream;
  std::optional<Tensor> losses;
};

struct HeadLogprobs : TokenLoss<LogprobOptions> {
  using TokenLoss::TokenLoss;

  [[nodiscard]] Tensor own_state(const HeadChunk& chunk) const override {
    return token_logprobs_state(chunk.logits, target(chunk), options(chunk), context_);
  }
  [[nodiscard]] Tensor merged_state(const HeadChunk& chunk) const override {
    return merge_token_logprobs_states(chunk.logits, target(chunk), options(chunk), context_);
  }
  void finish(const HeadChunk& chunk, bool with_values, bool with_gradient) const override {
    if (with_values) {
      const TokenLogprobs values = token_logprobs(chunk.logits, target(chunk), options(chunk), context_);
      keep(values.logp, logp.value(), chunk);
      if (values.entropy) keep(*values.entropy, entropy.value(), chunk);
    }
    if (!with_gradient) return;
    token_logprobs_backward(part(logp.value(), chunk), entropy ? std::optional(part(*entropy, chunk)) : std::nullopt,
                            chunk.logits, target(chunk), options(chunk), {chunk.logits}, context_);
  }

  // The results going forward, and their gradients going backward.
  std::optional<Tensor> logp;
  std::optional<Tensor> entropy;
};

}  // namespace sumexp
