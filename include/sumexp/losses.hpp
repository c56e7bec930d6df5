#pragma once

#include <cstdint>
#include <optional>

#include "sumexp/softmax.hpp"

// Losses, log-probabilities, entropy and KL are float32, or float64 for float64 logits.
// A gradient has its logits' dtype and order of dimensions.
namespace sumexp {

enum class Reduction : std::uint8_t { none, sum, mean };

// Says that the logits are a slice of a larger vocabulary. Targets and class weights refer to the whole of it.
// Each holder takes its *_state, the holders exchange them, and each passes all of them to the usual function.
struct Shard {
  std::int64_t first_class = 0;
  std::int64_t classes = 0;         // in the whole vocabulary
  std::optional<View> states = {};  // stacked on a new first dimension, in the same order everywhere
};

struct LossOptions {
  int axis = -1;
  std::optional<View> class_weight = {};
  std::int64_t ignore_index = -100;
  Reduction reduction = Reduction::mean;
  std::optional<Numbers> normalizer = {};  // replaces the divisor of the mean
  double label_smoothing = 0;
  double z_loss = 0;
  Numbers temperature = 1.0;
  std::optional<double> softcap = {};
  std::optional<Shard> shard = {};
  std::optional<View> mask = {};  // broadcasts to the logits; zero takes a class out of its row
};

// Where a gradient goes.
struct Destination {
  std::optional<View> out = {};  // a new tensor by default; may be the logits themselves
  // `out` holds the gradient for an upstream gradient of `unit`, so that same scalar leaves nothing to do.
  bool holds_unit_gradient = false;
  Numbers unit = 1.0;
  std::optional<Tensor>* row_losses = nullptr;  // for cross_entropy_with_gradient: receives them, before the reduction
};

struct LossAndGradient {
  Tensor loss;
  Tensor gradient;
  // Of a mean over class indices. As a backward call's normalizer, it saves counting the targets again.
  std::optional<Tensor> divisor;
};

// `target` holds class indices, with the logits' shape less the axis, or probabilities, with their whole shape.
Tensor cross_entropy(const View& logits, const View& target, const LossOptions& options = {},
                     const Context& context = {});
void cross_entropy(const View& logits, const View& target, const View& out, const LossOptions& options = {},
                   const Context& context = {});
// `grad` is 0-d, or has the loss's shape.
Tensor cross_entropy_backward(const View& grad, const View& logits, const View& target, const LossOptions& options = {},
                              const Destination& destination = {}, const Context& context = {});
// Both from one pass over the logits. No `grad` means 1.
LossAndGradient cross_entropy_with_gradient(const std::optional<View>& grad, const View& logits, const View& target,
                                            const LossOptions& options = {}, const Destination& destination = {},
                                            const Context& context = {});

struct LogprobOptions {
  int axis = -1;
  Numbers temperature = 1.0;
  std::optional<double> softcap = {};
  std::int64_t ignore_index = -100;
  bool return_entropy = false;
  std::optional<Shard> shard = {};
  std::optional<View> mask = {};  // broadcasts to the logits; zero takes a class out of its row
};

struct TokenLogprobs {
  Tensor logp;
  std::optional<Tensor> entropy;
};

// `target` has the logits' shape less the axis, or any size along it for several targets a row. `logp` has its shape.
// The entropy has one value a row, and is 0 where the row has targets and all are ignored.
TokenLogprobs token_logprobs(const View& logits, const View& target, const LogprobOptions& options = {},
                             const Context& context = {});
void token_logprobs(const View& logits, const View& target, const View& out, const LogprobOptions& options = {},
                    const Context& context = {});
// `entropy_grad` needs `return_entropy`.
Tensor token_logprobs_backward(const View& logp_grad, const std::optional<View>& entropy_grad, const View& logits,
                               const View& target, const LogprobOptions& options = {},
                               const Destination& destination = {}, const Context& context = {});

// A shard's partial state: the logits' shape less the axis, and then a few numbers.
Tensor cross_entropy_state(const View& logits, const View& target, const LossOptions& options,
                           const Context& context = {});
Tensor token_logprobs_state(const View& logits, const View& target, const LogprobOptions& options,
                            const Context& context = {});
// Merges `options.shard->states` into one state, for exchanges that go in stages.
Tensor merge_cross_entropy_states(const View& logits, const View& target, const LossOptions& options,
                                  const Context& context = {});
Tensor merge_token_logprobs_states(const View& logits, const View& target, const LogprobOptions& options,
                                   const Context& context = {});

struct DivergenceOptions {
  int axis = -1;
  Numbers temperature = 1.0;
  std::optional<double> softcap = {};
  std::optional<View> mask = {};
};

enum class Side : std::uint8_t { p, q };

// KL(softmax(p_logits) || softmax(q_logits)), one value a row.
Tensor kl_divergence(const View& p_logits, const View& q_logits, const DivergenceOptions& options = {},
                     const Context& context = {});
void kl_divergence(const View& p_logits, const View& q_logits, const View& out, const DivergenceOptions& options = {},
                   const Context& context = {});
Tensor kl_divergence_backward(const View& grad, const View& p_logits, const View& q_logits, Side side,
                              const DivergenceOptions& options = {}, const Context& context = {});
void kl_divergence_backward(const View& grad, const View& p_logits, const View& q_logits, Side side, const View& out,
                            const DivergenceOptions& options = {}, const Context& context = {});

}  // namespace sumexp
