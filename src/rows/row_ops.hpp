#pragma once

#include "ops/cross_entropy/math.hpp"
#include "ops/distillation/math.hpp"
#include "ops/kl_divergence/math.hpp"
#include "ops/logsumexp/math.hpp"
#include "ops/softmax/backward_math.hpp"
#include "ops/softmax/math.hpp"
#include "ops/sum/math.hpp"
#include "ops/token_logprobs/math.hpp"

namespace sumexp::ops {

// Calls `visitor(Op{})` with the struct that defines `op`.
template <class Visitor>
SUMEXP_INLINE decltype(auto) visit(RowOp op, Visitor&& visitor) {
  switch (op) {
    case RowOp::softmax: return visitor(Softmax{});
    case RowOp::log_softmax: return visitor(LogSoftmax{});
    case RowOp::softmax_backward: return visitor(SoftmaxBackward{});
    case RowOp::log_softmax_backward: return visitor(LogSoftmaxBackward{});
    case RowOp::logsumexp: return visitor(LogSumExp{});
    case RowOp::cross_entropy: return visitor(CrossEntropy{});
    case RowOp::soft_cross_entropy: return visitor(SoftCrossEntropy{});
    case RowOp::masked_soft_cross_entropy: return visitor(MaskedSoftCrossEntropy{});
    case RowOp::token_entropy: return visitor(TokenEntropy{});
    case RowOp::token_moments: return visitor(TokenMoments{});
    case RowOp::kl_divergence: return visitor(KlDivergence{});
    case RowOp::jensen_shannon: return visitor(JensenShannon{});
    default: return visitor(Sum{});
  }
}

SUMEXP_INLINE int state_fields(RowOp op) {
  return visit(op, []<class Op>(Op) { return State<Op, float>::kFields; });
}

// The operand for `count` states of each of a problem's rows, row after row.
inline RowOperand dense_states(const RowProblem& problem, void* data, std::int64_t count) {
  RowOperand states{{data, problem.accumulator}, state_fields(problem.op), problem.rows};
  std::int64_t stride = count * states.axis_stride;
  for (int d = 0; d < problem.rows.size(); stride *= problem.rows[d++]) states.strides[d] = stride;
  return states;
}

}  // namespace sumexp::ops
