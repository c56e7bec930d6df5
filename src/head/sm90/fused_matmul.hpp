#pragma once

#include <optional>

#include "head/projection.hpp"
#include "rows/problem.hpp"
#include "sumexp/context.hpp"

// A head's matmul on sm_90, with a row operation on its float32 accumulators, so that no logit is stored.
namespace sumexp::gpu {

// Whether this build has these kernels.
inline constexpr bool kHasFusedMatmul = SUMEXP_HAS_FUSED_MATMUL;

// The logits of at least one token and one class. The matrices are halves, with rows that are dense and aligned to 16
// bytes. `rows` is over (tokens, classes), and gives its settings and what each token has.
struct FusedLogits {
  FusedLogits(View hidden, const Projection& head, const Slice& classes, const RowProblem& rows)
      : hidden(std::move(hidden)), weight(head.weight.slice(0, classes)), rows(rows) {
    if (head.bias) bias = head.bias->slice(0, classes);
  }

  View hidden;
  View weight;
  std::optional<View> bias;
  const RowProblem& rows;
};

// The exponentials of a chunk's scores, times the slope of any cap. But for one factor a row and the target's place,
// they are the gradient of a cross-entropy, which thus needs no pass of its own.
struct Exponentials {
  View values;     // bfloat16, with rows as those of `hidden`
  View reference;  // a state of some of each row's places, from whose peak the scores are taken
};

bool runs_fused_matmul(Device device, const Context& context);

// States of parts of each row, stacked on a first dimension.
Tensor fold_logits(const FusedLogits& logits, RowOp op, const std::optional<Exponentials>& exponentials,
                   const Context& context);

// Writes the gradient in the logits, from the states of whole rows.
void emit_gradient(const FusedLogits& logits, RowOp op, const View& states, const View& gradient,
                   const Context& context);

// Turns the exponentials into the gradient less a factor for each row, and returns those factors.
Tensor factor_gradient(const FusedLogits& logits, const Exponentials& exponentials, const View& states,
                       const Context& context);

}  // namespace sumexp::gpu
