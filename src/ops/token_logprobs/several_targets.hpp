#pragma once

#include <list>

#include "rows/class_call.hpp"
#include "select/target_steps.hpp"

namespace sumexp {

// token_logprobs for a target with the logits' shape, but any size along the class axis.
// A row's state is that of the row kernels, followed by the logits of its targets. All results follow from it.
class SeveralTargets {
 public:
  static bool given(const View& logits, const View& target) { return target.rank() == logits.rank(); }

  // The arguments must outlive it.
  SeveralTargets(const View& logits, const View& target, const LogprobOptions& options, const Context& context);

  Tensor own_state() { return state(false); }
  Tensor merged_state();
  TokenLogprobs values();
  Tensor gradient(const View& logp_grad, const std::optional<View>& entropy_grad, const Destination& destination);

 private:
  Tensor state(bool merges);
  void read_row_state(RowCall& call, const View& state, RowOp op);
  void read_picked(RowCall& call, const View& state, RowOp op);
  Tensor logp_from(const View& state, DType dtype);

  [[nodiscard]] View picked_in(const View& state) const;
  const View& hold(const View& view) { return held_.emplace_back(view); }
  const View& bind(TargetSteps::Array array, const View& view);
  void bind_rows(TargetSteps::Array array, const View& view);
  const View& scratch(TargetSteps::Array array, std::int64_t length, DType dtype);
  void run(TargetSteps::Step step) const;

  const View& logits_;
  const View& target_;
  const LogprobOptions& options_;
  const Context& context_;
  RowOp op_;
  ClassCall call_;  // the last pass over the logits or their states
  int axis_;
  TargetSteps steps_;
  std::optional<View> leader_;
  std::list<View> held_;  // what the calls and the steps read
};

}  // namespace sumexp
