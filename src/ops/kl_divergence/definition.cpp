#include "core/checks.hpp"
#include "core/fail.hpp"
#include "scores/options.hpp"
#include "sumexp/losses.hpp"

namespace sumexp {
namespace {

// `lead` is whichever of the two a new result should follow in memory.
struct DivergenceCall : RowCall {
  DivergenceCall(const View& p, const View& q, const View& lead, const DivergenceOptions& options,
                 const Context& context)
      : RowCall(RowOp::kl_divergence, lead, options.axis, accumulator_for(p.dtype(), q.dtype()), context) {
    check_floating(p, "p_logits");
    check_floating(q, "q_logits");
    check_same_shape(q, p.shape(), "q_logits");
    read_places(kScores, p, "p_logits");
    read_places(kFirst, q, "q_logits");
    read_scaling(*this, options.temperature, options.softcap);
    if (options.mask) read_places(kMask, *options.mask, "mask");
    settings().empty_is_zero = options.mask.has_value();
  }
};

}  // namespace

Tensor kl_divergence(const View& p_logits, const View& q_logits, const DivergenceOptions& options,
                     const Context& context) {
  return named("kl_divergence", [&] {
    DivergenceCall call(p_logits, q_logits, p_logits, options, context);
    Tensor divergence = call.write_rows(kResult, accumulator_for(p_logits.dtype(), q_logits.dtype()));
    call.run();
    return divergence;
  });
}

Tensor kl_divergence_backward(const View& grad, const View& p_logits, const View& q_logits, Side side,
                              const DivergenceOptions& options, const Context& context) {
  return named("kl_divergence_backward", [&] {
    const View& logits = side == Side::p ? p_logits : q_logits;
    DivergenceCall call(p_logits, q_logits, logits, options, context);
    check_floating(grad, "grad");
    call.read_rows(kUpstream, grad, "grad");
    call.settings().gradient_of_first = side == Side::q;
    Tensor gradient = call.write_places({}, logits.dtype());
    call.run();
    return gradient;
  });
}

}  // namespace sumexp
