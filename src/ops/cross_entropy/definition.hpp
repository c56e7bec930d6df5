#pragma once

#include "scores/class_call.hpp"

namespace sumexp {

struct CrossEntropy {
  static constexpr table::Traits kTraits{"cross_entropy", "cross_entropy_backward", {"logits"}};
  View logits = table::unset();
  View target = table::unset();
  LossOptions options = {};

  // Those that a linear head takes too.
  static void list_options(const table::Visitor& each, LossOptions& options);
  void list(const table::Visitor& each);
  ClassCall check(const Context& context, bool needs_states = true) const;
  void read_grad(ClassCall& call, const View& grad) const;
  void infer(table::Results& results) const;
  void run(ClassCall& call, table::Results& results) const;

  [[nodiscard]] int state_fields() const;
  static void take_state(ClassCall& call, const View& state, bool merges);
};

}  // namespace sumexp
