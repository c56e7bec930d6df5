#pragma once

#include <optional>

#include "head/operands.hpp"
#include "head/plan/head_plan.hpp"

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

// The states of whole rows, which one pass may leave for the next.
struct RowStates {
  std::optional<Tensor> all;
  bool are_kept = false;
};

// Where a pass puts each gradient, as matrices.
struct HeadSums {
  std::optional<View> hidden;
  std::optional<View> weight;
  std::optional<View> bias;
};

// Goes once over all logits, in chunks of tokens or of classes.
void run_pass(const HeadOperands& head, const HeadLoss& loss, const plan::HeadPass& pass, bool by_tokens, HeadSums sums,
              RowStates& states, bool with_values);

}  // namespace sumexp
