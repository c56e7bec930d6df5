#pragma once

#include <list>

#include "ops/token_logprobs/definition.hpp"
#include "select/target_steps.hpp"

namespace sumexp {

// Runs token_logprobs for a target with the logits' shape, but any size along the class axis.
// A row's state is that of the row kernels, followed by the logits of its targets. All results follow from it.
class SeveralTargets {
 public:
  SeveralTargets(const Logprobs& given, ClassCall& checked);

  void write_state(const View& state, bool merges);
  void values(const View& logp, const std::optional<View>& entropy);
  void gradient(const View& logp_grad, const std::optional<View>& entropy_grad, const View& result);

 private:
  // From the logits, or from the states of all shards.
  View whole_state();
  [[nodiscard]] RowCall over_picked(const View& state, RowOp op) const;
  void write_logp(const View& state, const View& logp);

  [[nodiscard]] View picked_in(const View& state) const;
  const View& bind(TargetSteps::Array array, const View& view);
  void bind_rows(TargetSteps::Array array, const View& view);
  const View& scratch(TargetSteps::Array array, std::int64_t length, DType dtype);
  void run(TargetSteps::Step step) const;

  const View& target_;
  const LogprobOptions& options_;
  ClassCall& call_;  // the last pass over the logits or their states
  RowOp op_;
  int axis_;
  TargetSteps steps_;
  std::list<View> held_;  // what the steps read
};

}  // namespace sumexp
