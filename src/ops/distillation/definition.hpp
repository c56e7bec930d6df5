#pragma once

#include "rows/row_call.hpp"
#include "sumexp/distillation.hpp"
#include "table/operation.hpp"

namespace sumexp {

inline RowOp divergence_for(double beta) {
  return beta == 0 || beta == 1 ? RowOp::kl_divergence : RowOp::jensen_shannon;
}

struct Distillation {
  static constexpr table::Traits kTraits{"distillation_loss", "distillation_loss_backward", {"logits"}};
  View logits = table::unset();
  View teacher_logits = table::unset();
  DistillationOptions options = {};

  // Those that a linear head takes too.
  static void list_options(const table::Visitor& each, DistillationOptions& options);
  void list(const table::Visitor& each);
  // Of the loss and the states.
  [[nodiscard]] DType dtype() const { return accumulator_for(logits.dtype(), teacher_logits.dtype()); }
  [[nodiscard]] RowCall check(const Context& context) const;
  void read_grad(RowCall& call, const View& grad) const;
  void infer(table::Results& results) const;
  void run(RowCall& call, table::Results& results) const;

  // Writes the loss, the gradient or both, unchecked. The gradient has any floating dtype, and may be the logits.
  // Returns the divisor of the mean, if the kept rows had to be counted for it.
  std::optional<Tensor> run_into(RowCall& call, const std::optional<View>& loss,
                                 const std::optional<View>& gradient) const;
};

}  // namespace sumexp
