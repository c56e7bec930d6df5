#pragma once

#include <optional>

#include "head/plan/head_plan.hpp"
#include "sumexp/linear_head.hpp"

namespace sumexp {

// The logits of some tokens, for some or all classes.
struct HeadChunk {
  View logits;
  Slice rows;
  std::optional<Shard> shard;
};

// What a head does with each chunk.
class HeadLoss {
 public:
  virtual ~HeadLoss() = default;
  [[nodiscard]] virtual Tensor own_state(const HeadChunk& chunk) const = 0;
  [[nodiscard]] virtual Tensor merged_state(const HeadChunk& chunk) const = 0;
  // Takes the chunk's values if the call has any to give, and writes the gradient over the logits if asked.
  virtual void finish(const HeadChunk& chunk, bool with_values, bool with_gradient) const = 0;
};

// Checks a head's operands, and sweeps over its logits in chunks.
class HeadCall {
 public:
  // If it `takes_several`, a target with the hidden states' rank has several classes a token, on its last dimension.
  HeadCall(const LinearHead& head, const View& target, const Context& context, bool takes_several = false);

  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] DType accumulator() const;
  [[nodiscard]] std::int64_t tokens() const { return hidden_.shape()[0]; }
  [[nodiscard]] const Context& context() const { return context_; }

  // An input with one value for each token, as one dimension. A 0-d one stays so.
  [[nodiscard]] Tensor flat(const View& view, const char* role) const;
  // The same for one value a target. With several a token, they are a second dimension.
  [[nodiscard]] Tensor flat_targets(const View& view, const char* role) const;
  // A new result with one value for each token.
  [[nodiscard]] Tensor new_values() const;

  // Whether gradients can be taken before their upstream factor is known, which float16 ones then wait for in float32.
  [[nodiscard]] bool can_take_early(const HeadWanted& wanted) const;

  // Takes the values alone, and returns the rows' states if asked.
  std::optional<Tensor> take_values(const HeadLoss& loss, bool keeps_states);
  // Takes the values too, and leaves the gradients in the dtypes that they were summed in.
  HeadGradients take_early_gradients(const HeadLoss& loss, const HeadWanted& wanted);
  HeadGradients take_gradients(const HeadLoss& loss, const HeadWanted& wanted, const std::optional<Tensor>& states);

 private:
  // Where a pass puts each gradient, as matrices.
  struct Sums {
    std::optional<View> hidden;
    std::optional<View> weight;
    std::optional<View> bias;
  };

  [[nodiscard]] std::int64_t early_bytes(const HeadWanted& wanted) const;
  HeadGradients sweep(const HeadLoss& loss, const HeadWanted& wanted, bool is_early, bool with_values);
  void check_options(const HeadLoss& loss) const;
  void run_pass(const HeadLoss& loss, const plan::HeadPass& pass, bool by_tokens, Sums sums, bool with_values);
  void find_states(const HeadLoss& loss, HeadChunk& chunk, std::optional<Tensor>& held);
  void compute_logits(const View& logits, const Slice& rows, const Slice& classes) const;
  void add_gradients(const View& logits, const View& narrow, const Slice& rows, const Slice& classes,
                     const Sums& sums) const;

  const LinearHead& head_;
  const Context& context_;
  DType dtype_;
  DType logit_dtype_;  // float32 where halves could not hold the bias; their gradient is then narrowed for its products
  Dims token_shape_;
  Dims target_shape_;
  Tensor hidden_;  // (tokens, width), in dtype_
  Tensor weight_;
  HeadShard shard_;  // the whole vocabulary, with nothing to gather, if the head has none
  std::optional<Tensor> states_;
  bool has_states_ = false;
  bool keeps_states_ = false;
};

// Multiplies gradients by a 0-d array, in place unless it `converts` them to other dtypes, those of the operands.
HeadGradients scale_gradients(const HeadGradients& gradients, const View& factor, const LinearHead& head, bool converts,
                              const Context& context);

}  // namespace sumexp
