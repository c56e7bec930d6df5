#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "sumexp/distillation.hpp"
#include "sumexp/losses.hpp"

// Losses over the logits hidden @ weight.T + bias, of which only a chunk exists at a time.
// Targets are class indices. The options' axis, class_weight and shard must stay unset.
namespace sumexp {

inline constexpr std::int64_t kDefaultWorkspaceBytes = 900'000'000;

// Says that the weight is a slice of a larger vocabulary. Every holder makes the same call with the same hidden states
// and targets, and gets the same loss. The holders' hidden gradients add up to the whole one.
struct HeadShard {
  std::int64_t first_class = 0;
  std::int64_t classes = 0;       // in the whole vocabulary
  std::int64_t most_classes = 0;  // of any holder, so that all take the same chunks
  // Stacks every holder's states on a new first dimension, in the same order everywhere. All call it as often.
  std::function<Tensor(const Tensor& states)> gather;
};

struct LinearHead {
  View hidden;  // (..., width)
  View weight;  // (classes, width)
  std::optional<View> bias = {};
  std::optional<DType> dtype = {};  // of the products; by default what hidden, weight and a float64 bias promote to
  std::int64_t workspace_bytes = kDefaultWorkspaceBytes;  // for a chunk of logits and any float32 sums
  std::optional<HeadShard> shard = {};
};

struct HeadWanted {
  bool hidden = false;
  bool weight = false;
  bool bias = false;
  bool temperature = false;
};

struct HeadGradients {
  std::optional<Tensor> hidden;
  std::optional<Tensor> weight;
  std::optional<Tensor> bias;
  std::optional<Tensor> temperature = {};  // in the loss's dtype; 0-d for a number
};

// What a forward call leaves to shorten its backward form.
struct HeadSaved {
  std::optional<Tensor> states;          // of each row
  HeadGradients unit_gradients;          // for an upstream gradient of 1; the backward form scales them in place
  std::optional<Tensor> tokens = {};     // those that the states belong to, if some are ignored
  std::optional<Tensor> logits = {};     // if they fit the workspace, in a form that the backward form writes over
  std::optional<Tensor> reference = {};  // for that form
};

struct LinearLoss {
  Tensor loss;
  HeadSaved saved;
};

struct LinearLogprobs : TokenLogprobs {
  HeadSaved saved;
};

// For a mean or a sum, this also takes the `wanted` gradients while it has each chunk, which saves a matmul.
LinearLoss linear_cross_entropy(const LinearHead& head, const View& target, const LossOptions& options = {},
                                const HeadWanted& wanted = {}, const Context& context = {});
// Gradients have their operands' shapes and dtypes. `saved` serves once, for the same `wanted`, and may be left out.
HeadGradients linear_cross_entropy_backward(const View& grad, const LinearHead& head, const View& target,
                                            const LossOptions& options, const HeadWanted& wanted,
                                            const HeadSaved& saved = {}, const Context& context = {});

// For several targets a token, `target` has a last dimension of any size in place of the hidden states' width.
LinearLogprobs linear_token_logprobs(const LinearHead& head, const View& target, const LogprobOptions& options = {},
                                     const HeadWanted& wanted = {}, const Context& context = {});
HeadGradients linear_token_logprobs_backward(const View& logp_grad, const std::optional<View>& entropy_grad,
                                             const LinearHead& head, const View& target, const LogprobOptions& options,
                                             const HeadWanted& wanted, const HeadSaved& saved = {},
                                             const Context& context = {});

// Another head over the same tokens and classes, with a width of its own. It is sharded as the student is.
struct Teacher {
  View hidden;
  View weight;
  std::optional<View> bias = {};
};

// As linear_cross_entropy. With a shard, the temperature has no gradient.
LinearLoss linear_distillation_loss(const LinearHead& head, const Teacher& teacher,
                                    const DistillationOptions& options = {}, const HeadWanted& wanted = {},
                                    const Context& context = {});
HeadGradients linear_distillation_loss_backward(const View& grad, const LinearHead& head, const Teacher& teacher,
                                                const DistillationOptions& options, const HeadWanted& wanted,
                                                const HeadSaved& saved = {}, const Context& context = {});

}  // namespace sumexp
