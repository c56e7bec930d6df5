#pragma once

#include <functional>
#include <optional>

#include "sumexp/losses.hpp"

// The divergence between a teacher's distribution p and a student's q. Only the student has a gradient.
namespace sumexp {

struct DistillationOptions {
  int axis = -1;
  // 0 gives KL(p || q), and 1 KL(q || p). In between it is beta KL(p || m) + (1 - beta) KL(q || m), where m is
  // beta p + (1 - beta) q.
  double beta = 0;
  Numbers temperature = 1.0;  // of both
  std::optional<double> softcap = {};
  std::optional<double> teacher_softcap = {};
  std::optional<View> keep = {};  // one for each row; zero leaves it out of the loss, the gradient and the mean
  Reduction reduction = Reduction::mean;
  std::optional<Numbers> normalizer = {};  // replaces the divisor of the mean
  // From distillation_state with the same options. The logits may then be any slice of the classes, even an empty one.
  std::optional<View> state = {};
};

Tensor distillation_loss(const View& logits, const View& teacher_logits, const DistillationOptions& options = {},
                         const Context& context = {});
void distillation_loss(const View& logits, const View& teacher_logits, const View& out,
                       const DistillationOptions& options = {}, const Context& context = {});
// `grad` is 0-d, or has the loss's shape. `out` may be the logits themselves.
Tensor distillation_loss_backward(const View& grad, const View& logits, const View& teacher_logits,
                                  const DistillationOptions& options = {}, const std::optional<View>& out = {},
                                  const Context& context = {});
// Both from one pass over the logits, or two for a beta between 0 and 1. No `grad` means 1.
LossAndGradient distillation_loss_with_gradient(const std::optional<View>& grad, const View& logits,
                                                const View& teacher_logits, const DistillationOptions& options = {},
                                                const std::optional<View>& out = {}, const Context& context = {});

// Stacks every holder's states on a new first dimension, in the same order everywhere.
using GatherStates = std::function<Tensor(const Tensor& states)>;

// The state of whole rows: the logits' shape less the axis, and then a few numbers. If the logits are a slice of a
// larger vocabulary, every holder of one makes this call with a `gather`, which is called once, or twice for a beta
// between 0 and 1.
Tensor distillation_state(const View& logits, const View& teacher_logits, const DistillationOptions& options = {},
                          const GatherStates& gather = {}, const Context& context = {});

}  // namespace sumexp
