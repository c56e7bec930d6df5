#include "core/checks.hpp"
#include "scores/options.hpp"
#include "table/operation.hpp"

namespace sumexp {
namespace {

using namespace table;

struct Divergence {
  static constexpr Traits kTraits{"kl_divergence", "kl_divergence_backward", {"p_logits", "q_logits"}};
  View p = unset();
  View q = unset();
  DivergenceOptions options = {};

  void list(const Visitor& each) {
    each({"p_logits", &p, Role::scores});
    each({"q_logits", &q, Role::scores});
    each({"axis", &options.axis});
    each({"temperature", &options.temperature, Role::per_row});
    each({"softcap", &options.softcap, Role::plain, 2});
    each({"mask", &options.mask, Role::mask, 2});
  }
  RowCall check(const Context& context) const {
    RowCall call(RowOp::kl_divergence, p, options.axis, accumulator_for(p.dtype(), q.dtype()), context);
    check_floating(p, "p_logits");
    check_floating(q, "q_logits");
    check_same_shape(q, p.shape(), "q_logits");
    call.read_places(kScores, p, "p_logits");
    call.read_places(kFirst, q, "q_logits");
    read_scaling(call, options.temperature, options.softcap);
    call.settings().first_softcap = call.settings().softcap;
    read_mask(call, options.mask);
    return call;
  }
  void infer(Results& results) const {
    results.declare(rows_of(p, options.axis, accumulator_for(p.dtype(), q.dtype())));
  }
  static void run(RowCall& call, Results& results) {
    call.write_rows(kResult, results[0]);
    call.run();
  }
};

struct DivergenceBackward : Divergence {
  static constexpr Traits kTraits{"kl_divergence_backward"};
  View grad = unset();
  bool in_q = false;

  void list(const Visitor& each) {
    each({"grad", &grad, Role::upstream});
    Divergence::list(each);
    each({"in_q", &in_q, Role::picks_second});
  }
  RowCall check(const Context& context) const {
    RowCall call = Divergence::check(context);
    check_floating(grad, "grad");
    call.read_rows(kUpstream, grad, "grad");
    call.settings().gradient_of_first = in_q;
    return call;
  }
  void infer(Results& results) const { results.declare(in_q ? like(q, q.dtype()) : like(p, p.dtype())); }
  static void run(RowCall& call, Results& results) { call.run_into(results[0]); }
};

const Entries<Divergence, DivergenceBackward> kEntries;

}  // namespace

Tensor kl_divergence(const View& p_logits, const View& q_logits, const DivergenceOptions& options,
                     const Context& context) {
  return call(Divergence{p_logits, q_logits, options}, context)[0];
}

Tensor kl_divergence_backward(const View& grad, const View& p_logits, const View& q_logits, Side side,
                              const DivergenceOptions& options, const Context& context) {
  return call(DivergenceBackward{{p_logits, q_logits, options}, grad, side == Side::q}, context)[0];
}

void kl_divergence(const View& p_logits, const View& q_logits, const View& out, const DivergenceOptions& options,
                   const Context& context) {
  call(Divergence{p_logits, q_logits, options}, context, out);
}

void kl_divergence_backward(const View& grad, const View& p_logits, const View& q_logits, Side side, const View& out,
                            const DivergenceOptions& options, const Context& context) {
  call(DivergenceBackward{{p_logits, q_logits, options}, grad, side == Side::q}, context, out);
}

}  // namespace sumexp
