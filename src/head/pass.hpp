#pragma once

#include "head/route.hpp"

namespace sumexp {

// Goes once over all logits, and takes the `gradients` that the pass names, as matrices.
void run_pass(const HeadOperands& head, Route& route, const plan::HeadPass& pass, const HeadGradients& gradients);

// What that takes for each token of a block.
std::int64_t block_bytes(const HeadOperands& head, const HeadWanted& wanted);

}  // namespace sumexp
