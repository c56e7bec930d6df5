#pragma once

#include "scores/class_call.hpp"

namespace sumexp {

struct Logprobs {
  static constexpr table::Traits kTraits{"token_logprobs", "token_logprobs_backward", {"logits"}, true};
  View logits = table::unset();
  View target = table::unset();
  LogprobOptions options = {};

  [[nodiscard]] bool has_several_targets() const { return target.rank() == logits.rank(); }

  // Those that a linear head takes too.
  static void list_options(const table::Visitor& each, LogprobOptions& options);
  void list(const table::Visitor& each);
  ClassCall check(const Context& context, bool needs_states = true) const;
  void read_grads(ClassCall& call, const View& grad, const std::optional<View>& entropy_grad) const;
  void infer(table::Results& results) const;
  void run(ClassCall& call, table::Results& results) const;

  [[nodiscard]] std::int64_t state_fields() const;
  void take_state(ClassCall& call, const View& state, bool merges) const;
};

}  // namespace sumexp
