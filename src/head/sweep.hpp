#pragma once

#include "head/loss.hpp"
#include "head/operands.hpp"

namespace sumexp {

// What a head takes from its logits, in one pass or two.
struct Sweep {
  bool with_values = false;
  HeadWanted wanted = {};     // now
  HeadWanted expected = {};   // of a later sweep, for which this one saves the states, and the logits if they fit
  bool keeps_states = false;  // in any case
  HeadSaved saved = {};

  // The gradients come in the dtypes that they were summed in. Their memory is from `for_results`.
  HeadGradients run(const HeadOperands& head, const HeadLoss& loss, const Context& for_results);
};

inline bool needs_matmul(const HeadWanted& wanted) { return wanted.hidden || wanted.weight || wanted.bias; }

// Whether the forward pass can take the gradients. Float16 ones must be held as float32 until their upstream gradient
// is known, and that must fit the workspace.
bool can_take_early(const LinearHead& head, const HeadWanted& wanted);

// The dtype in which the gradient of `operand`, the hidden states or the weight, is summed.
DType sum_dtype(const LinearHead& head, const View& operand, bool is_early);

}  // namespace sumexp
