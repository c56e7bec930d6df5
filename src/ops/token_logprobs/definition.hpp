#pragma once

#include "scores/class_call.hpp"

namespace sumexp {

inline RowOp logprobs_op(const LogprobOptions& options, bool keeps_moments) {
  if (keeps_moments) return RowOp::token_moments;
  return options.return_entropy ? RowOp::token_entropy : RowOp::cross_entropy;
}

struct Logprobs {
  static constexpr table::Traits kTraits{"token_logprobs", "token_logprobs_backward", {"logits"}, true};
  View logits = table::unset();
  View target = table::unset();
  LogprobOptions options = {};
  bool keeps_moments = false;  // in its states, for a head whose temperature learns

  [[nodiscard]] bool has_several_targets() const { return target.rank() == logits.rank(); }

  // Those that a linear head takes too.
  static void list_options(const table::Visitor& each, LogprobOptions& options);
  void list(const table::Visitor& each);
  ClassCall check(const Context& context, bool needs_states = true) const;
  void read_grads(ClassCall& call, const View& grad, const std::optional<View>& entropy_grad) const;
  void infer(table::Results& results) const;
  void run(ClassCall& call, table::Results& results) const;

  // Of its own logits, or merged from the states of all shards.
  [[nodiscard]] Tensor state(bool merges, const Context& context) const;
  [[nodiscard]] std::int64_t state_fields() const;
  void take_state(ClassCall& call, const View& state, bool merges) const;
};

}  // namespace sumexp
