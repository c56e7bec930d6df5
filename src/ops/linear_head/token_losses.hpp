#pragma once

#include "head/kept_tokens.hpp"
#include "head/loss.hpp"
#include "ops/cross_entropy/definition.hpp"
#include "ops/token_logprobs/definition.hpp"

// The losses with targets that a head takes from its logits.
namespace sumexp {

// `Loss` is the definition of the loss over whole logits.
template <class Loss>
class TokenLoss : public HeadLoss {
 public:
  using Options = decltype(Loss::options);

  // `target` is that of the kept tokens. With `keeps_moments`, the states start with those of ops::TokenMoments.
  TokenLoss(const KeptTokens& tokens, HeadShard shard, View target, const Options& options, bool keeps_moments);

  [[nodiscard]] RowCall row_call(const HeadChunk& chunk) const override;
  [[nodiscard]] Tensor temperature_gradient(const View& states) override;

 protected:
  // The loss over a chunk, with these of its states.
  [[nodiscard]] Loss over(const HeadChunk& chunk, const Slice& fields = {}) const;
  // Binds what `finish` takes, and runs the call.
  void run(ClassCall& call, const HeadChunk& chunk, bool with_values, const std::optional<View>& gradient) const;

  const KeptTokens& tokens_;
  HeadShard shard_;
  View target_;
  Options options_;
  bool keeps_moments_;

 private:
  void read_upstream(ClassCall& call, const HeadChunk& chunk) const;

  std::optional<Tensor> temperature_;
};

class HeadCrossEntropy : public TokenLoss<CrossEntropy> {
 public:
  HeadCrossEntropy(const KeptTokens& tokens, const HeadShard& shard, const View& target, const LossOptions& options,
                   bool keeps_moments);

  [[nodiscard]] std::int64_t state_fields() const override;
  [[nodiscard]] Tensor states(const HeadChunk& chunk) const override;
  void finish(const HeadChunk& chunk, bool with_values, const std::optional<View>& gradient) const override;
  [[nodiscard]] std::optional<RowOps> row_ops() const override;

 private:
  RowOp op_;
  Slice own_fields_;  // of the states
};

class HeadLogprobs : public TokenLoss<Logprobs> {
 public:
  using TokenLoss::TokenLoss;

  [[nodiscard]] std::int64_t state_fields() const override;
  [[nodiscard]] Tensor states(const HeadChunk& chunk) const override;
  void finish(const HeadChunk& chunk, bool with_values, const std::optional<View>& gradient) const override;
  [[nodiscard]] std::optional<RowOps> row_ops() const override;

 private:
  [[nodiscard]] RowOp op() const { return logprobs_op(options_, keeps_moments_); }
  [[nodiscard]] bool has_several_targets() const { return target_.rank() == 2; }
};

}  // namespace sumexp
