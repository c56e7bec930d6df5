#pragma once

#include "head/sm90/fused_matmul.hpp"

// Two heads' matmuls in one kernel, for a divergence between them. p is the head whose logits the row problem has in
// kScores.
namespace sumexp::gpu {

// Both heads' scores of a chunk, in half the bytes of float32. They are relative to the peaks of their tile of classes,
// so a weight is off by at most 2^-11 of its gap there. Their difference keeps its relative accuracy.
struct LogitPairs {
  View higher;  // float16, as the rows of an Exponentials: the higher of the two gaps
  View lead;    // p's gap less q's
  View peaks;   // dense float32, of (tokens, tiles, 2)
};

// States of parts of each row under ops::KlDivergence, stacked on a first dimension, from the accumulators.
Tensor fold_divergence(const FusedLogits& p, const FusedLogits& q, const std::optional<LogitPairs>& pairs,
                       const Context& context);

// The same under ops::JensenShannon, from the pairs and the `prior` states of whole rows.
Tensor fold_mixture(const RowProblem& rows, const LogitPairs& pairs, const View& prior, const Context& context);

// Writes the gradient under the problem's operation. It may replace `higher`.
void emit_from_pairs(const RowProblem& rows, const LogitPairs& pairs, const View& states, const View& gradient,
                     const Context& context);

}  // namespace sumexp::gpu
