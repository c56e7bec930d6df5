#include "core/fail.hpp"
#include "ops/token_logprobs/several_targets.hpp"
#include "rows/class_call.hpp"
#include "scores/options.hpp"

namespace sumexp {
namespace {

struct LogprobCall : ClassCall {
  LogprobCall(const View& logits, const View& target, const LogprobOptions& options, const Context& context)
      : ClassCall(options.return_entropy ? RowOp::token_entropy : RowOp::cross_entropy, logits, options, context) {
    settings().result_sign = -1;
    read_targets(*this, target);
  }
};

}  // namespace

TokenLogprobs token_logprobs(const View& logits, const View& target, const LogprobOptions& options,
                             const Context& context) {
  return named("token_logprobs", [&] {
    if (SeveralTargets::given(logits, target)) return SeveralTargets(logits, target, options, context).values();
    LogprobCall call(logits, target, options, context);
    call.read_shard_states();
    TokenLogprobs result{call.write_rows(kResult, call.result_dtype()), {}};
    if (options.return_entropy) result.entropy = call.write_rows(kSecondResult, call.result_dtype());
    call.run();
    return result;
  });
}

Tensor token_logprobs_backward(const View& logp_grad, const std::optional<View>& entropy_grad, const View& logits,
                               const View& target, const LogprobOptions& options, const Destination& destination,
                               const Context& context) {
  return named("token_logprobs_backward", [&] {
    if (entropy_grad && !options.return_entropy) fail(ErrorKind::value, "entropy_grad needs return_entropy");
    if (SeveralTargets::given(logits, target)) {
      return SeveralTargets(logits, target, options, context).gradient(logp_grad, entropy_grad, destination);
    }
    LogprobCall call(logits, target, options, context);
    call.read_shard_states();
    call.read_upstream(kUpstream, logp_grad);
    if (entropy_grad) call.read_upstream(kSecondUpstream, *entropy_grad);
    Tensor gradient = call.write_gradient(destination);
    call.run();
    return gradient;
  });
}

Tensor token_logprobs_state(const View& logits, const View& target, const LogprobOptions& options,
                            const Context& context) {
  return named("token_logprobs", [&] {
    if (SeveralTargets::given(logits, target)) return SeveralTargets(logits, target, options, context).own_state();
    return LogprobCall(logits, target, options, context).own_state();
  });
}

Tensor merge_token_logprobs_states(const View& logits, const View& target, const LogprobOptions& options,
                                   const Context& context) {
  return named("token_logprobs", [&] {
    if (SeveralTargets::given(logits, target)) return SeveralTargets(logits, target, options, context).merged_state();
    return LogprobCall(logits, target, options, context).merged_state();
  });
}

}  // namespace sumexp
