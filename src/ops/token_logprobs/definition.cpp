#include "ops/token_logprobs/definition.hpp"

#include "core/checks.hpp"
#include "core/layout.hpp"
#include "ops/token_logprobs/several_targets.hpp"
#include "rows/row_ops.hpp"

namespace sumexp {
namespace {

using namespace table;

struct Backward : Logprobs {
  static constexpr Traits kTraits{"token_logprobs_backward"};
  View grad = unset();
  std::optional<View> entropy_grad = {};

  void list(const Visitor& each) {
    each({"grad", &grad, Role::upstream});
    each({"entropy_grad", &entropy_grad, Role::upstream});
    Logprobs::list(each);
  }
  ClassCall check(const Context& context) const {
    ClassCall call = Logprobs::check(context);
    read_grads(call, grad, entropy_grad);
    return call;
  }
  void infer(Results& results) const { results.declare(like(logits, logits.dtype())); }
  void run(ClassCall& call, Results& results) const {
    if (!has_several_targets()) return call.run_into(results[0]);
    // These two are read again after the gradient has been written.
    if (results.is_given()) check_apart(results[0], target, "target", false);
    if (results.is_given() && options.mask) check_apart(results[0], *options.mask, "mask", false);
    SeveralTargets(*this, call).gradient(grad, entropy_grad, results[0]);
  }
};

constexpr Traits kState{.name = "token_logprobs_state", .is_internal = true, .name_in_errors = "token_logprobs"};
using State = StateOf<Logprobs, kState>;

const Entries<Logprobs, Backward, State> kEntries;

}  // namespace

void Logprobs::list_options(const Visitor& each, LogprobOptions& options) {
  each({"axis", &options.axis});
  list_scaling(each, options);
  each({"ignore_index", &options.ignore_index});
  each({"return_entropy", &options.return_entropy});
}

void Logprobs::list(const Visitor& each) {
  each({"logits", &logits, Role::scores});
  each({"target", &target});
  list_options(each, options);
  each({"mask", &options.mask, Role::mask, 2});
  each({"shard", &options.shard, Role::shared, kInternal});
}

ClassCall Logprobs::check(const Context& context, bool needs_states) const {
  ClassCall call(logprobs_op(options, keeps_moments), logits, options, context);
  call.settings().result_sign = -1;
  if (!has_several_targets()) {
    call.read_targets(target);
    if (needs_states) call.read_shard_states(options.shard);
    return call;
  }
  const int axis = checked_axis(options.axis, logits.rank());
  Dims shape = logits.shape();
  shape[axis] = target.shape()[axis];
  check_targets(call, target, shape);
  if (needs_states && options.shard) call.read_states(states_of(*options.shard), shape[axis]);
  return call;
}

void Logprobs::read_grads(ClassCall& call, const View& grad, const std::optional<View>& entropy_grad) const {
  if (entropy_grad && !options.return_entropy) fail(ErrorKind::value, "entropy_grad needs return_entropy");
  if (entropy_grad) call.read_upstream(kSecondUpstream, *entropy_grad);
  if (!has_several_targets()) return call.read_upstream(kUpstream, grad);
  check_floating(grad, "grad");
  check_device(grad, call.device(), "grad");
  if (grad.rank() != 0 && grad.rank() != target.rank()) check_same_shape(grad, target.shape(), "grad");
  broadcast_strides(grad, target.shape(), "grad");
}

void Logprobs::infer(Results& results) const {
  const ShapeRule rows = rows_of(logits, options.axis, accumulator_for(logits.dtype()));
  ShapeRule logp = has_several_targets() ? like(target, rows.dtype) : rows;
  logp.in_place = false;
  results.declare(logp);
  if (options.return_entropy) results.declare(rows);
}

void Logprobs::run(ClassCall& call, Results& results) const {
  if (has_several_targets()) return SeveralTargets(*this, call).values(results[0], results.if_declared(1));
  call.write_rows(kResult, results[0]);
  if (options.return_entropy) call.write_rows(kSecondResult, results[1]);
  call.run();
}

std::int64_t Logprobs::state_fields() const {
  const std::int64_t picked = has_several_targets() ? target.shape()[checked_axis(options.axis, target.rank())] : 0;
  return ops::state_fields(logprobs_op(options, keeps_moments)) + picked;
}

void Logprobs::take_state(ClassCall& call, const View& state, bool merges) const {
  if (has_several_targets()) return SeveralTargets(*this, call).write_state(state, merges);
  call.write_rows(kStatesOut, state);
  call.run();
}

Tensor Logprobs::state(bool merges, const Context& context) const { return call(State{*this, merges}, context)[0]; }

TokenLogprobs token_logprobs(const View& logits, const View& target, const LogprobOptions& options,
                             const Context& context) {
  Results results = call(Logprobs{logits, target, options}, context);
  return {results[0], results.if_declared(1)};
}

Tensor token_logprobs_backward(const View& logp_grad, const std::optional<View>& entropy_grad, const View& logits,
                               const View& target, const LogprobOptions& options, const Destination& destination,
                               const Context& context) {
  return call(Backward{{logits, target, options}, logp_grad, entropy_grad}, context, destination.out)[0];
}

Tensor token_logprobs_state(const View& logits, const View& target, const LogprobOptions& options,
                            const Context& context) {
  return Logprobs{logits, target, options}.state(false, context);
}

Tensor merge_token_logprobs_states(const View& logits, const View& target, const LogprobOptions& options,
                                   const Context& context) {
  return Logprobs{logits, target, options}.state(true, context);
}

void token_logprobs(const View& logits, const View& target, const View& out, const LogprobOptions& options,
                    const Context& context) {
  call(Logprobs{logits, target, options}, context, out);
}

}  // namespace sumexp
