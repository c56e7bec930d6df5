#pragma once

#include "head/pass.hpp"

namespace sumexp {

// What a head takes from its logits, in one pass or two.
struct Sweep {
  bool with_values = false;
  HeadWanted wanted = {};
  RowStates states = {};

  // The gradients come from the allocator of `for_results`, in the dtypes that they were summed in.
  HeadGradients run(const HeadOperands& head, const HeadLoss& loss, const Context& for_results);
};

// Whether the forward pass can take the gradients. Float16 ones must be held as float32 until their upstream gradient
// is known, and that must fit the workspace.
bool can_take_early(const HeadOperands& head, const HeadWanted& wanted);

// The dtype in which the gradient of `operand`, the hidden states or the weight, is summed.
DType sum_dtype(const LinearHead& head, const View& operand, bool is_early);

}  // namespace sumexp
