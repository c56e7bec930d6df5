#include "ops/token_logprobs/several_targets.hpp"

#include "core/checks.hpp"
#include "core/fail.hpp"
#include "core/layout.hpp"
#include "rows/row_ops.hpp"
#include "runtime/cpu/threads.hpp"
#include "runtime/devices.hpp"
#include "scores/options.hpp"

namespace sumexp {

using enum TargetSteps::Array;
using Step = TargetSteps::Step;

SeveralTargets::SeveralTargets(const View& logits, const View& target, const LogprobOptions& options,
                               const Context& context)
    : logits_(logits),
      target_(target),
      options_(options),
      context_(context),
      op_(options.return_entropy ? RowOp::token_entropy : RowOp::cross_entropy),
      call_(op_, logits, options, context),
      axis_(call_.single_axis("the class dimension")) {
  if (is_floating(target.dtype()) || target.dtype() == DType::boolean) {
    fail(ErrorKind::type, "target must be integers, not ", target.dtype());
  }
  steps_.rows = logits.shape();
  steps_.width = logits.shape()[axis_];
  steps_.targets = steps_.rows[axis_] = target.shape()[axis_];
  check_same_shape(target, steps_.rows, "target");
  steps_.rows[axis_] = 1;
  steps_.settings = call_.settings();
  call_.settings().result_sign = -1;
  call_.read_aside(target, "target");
  bind(kTargets, target);
  bind(kLogits, logits);
  if (options.mask) bind(kKept, options.mask->broadcast_to(logits.shape()));
  if (steps_.targets == 0) return;
  leader_ = scratch(kLeader, 1, DType::int64).select(axis_, 0);
  run(Step::choose_leader);
  read_targets(call_, *leader_);
}

Tensor SeveralTargets::merged_state() {
  if (!options_.shard) fail(ErrorKind::value, "there are no states to merge without a shard");
  return state(true);
}

TokenLogprobs SeveralTargets::values() {
  const View& whole = hold(state(options_.shard.has_value()));
  TokenLogprobs result{logp_from(whole, call_.result_dtype()), {}};
  run(Step::zero_ignored);
  if (!options_.return_entropy) return result;
  read_row_state(call_, whole, op_);
  call_.write_rows(kResult, call_.result_dtype());
  result.entropy = call_.write_rows(kSecondResult, call_.result_dtype());
  call_.run();
  return result;
}

Tensor SeveralTargets::gradient(const View& logp_grad, const std::optional<View>& entropy_grad,
                                const Destination& destination) {
  check_floating(logp_grad, "grad");
  if (logp_grad.rank() != 0 && logp_grad.rank() != target_.rank()) check_same_shape(logp_grad, target_.shape(), "grad");
  call_.read_aside(logp_grad, "grad");
  bind(kLogpGrad, logp_grad.restrided(target_.shape(), broadcast_strides(logp_grad, target_.shape(), "grad")));
  const View& row_sum = hold(scratch(kRowSum, 1, DType::float64).select(axis_, 0));
  const auto read_upstream = [&](RowCall& call) {
    call.read_rows(kUpstream, row_sum, "grad");
    if (entropy_grad) call.read_rows(kSecondUpstream, *entropy_grad, "grad");
  };
  if (entropy_grad) check_floating(*entropy_grad, "grad");
  read_upstream(call_);
  if (options_.shard && options_.shard->states) call_.read_aside(*options_.shard->states, "states");
  Tensor result = call_.write_gradient(destination);

  scratch(kClassSum, steps_.targets, DType::float64);
  scratch(kTable, 2 * steps_.targets, DType::int64);
  run(Step::sum_upstream);
  const View& whole = hold(state(options_.shard.has_value()));
  logp_from(whole, call_.accumulator());

  // The dense pass, first over the targets' logits alone, where it keeps the accumulator's precision.
  RowCall spread(op_, hold(picked_in(whole)), axis_, call_.accumulator(), context_);
  read_picked(spread, whole, op_);
  read_upstream(spread);
  spread.settings().result_sign = -1;
  bind(kSpread, spread.write_places({}, call_.accumulator()));
  if (entropy_grad) {
    bind_rows(kEntropy, spread.write_rows(kSecondResult, call_.accumulator()));
    bind_rows(kEntropyGrad, *entropy_grad);
  }
  spread.run();
  read_row_state(call_, whole, op_);
  call_.run();
  if (const View* array = options_.temperature.array()) bind_rows(kTemperatures, call_.floating(*array));
  bind_rows(kAtPeak, whole.select(-1, 1));
  bind(kGradient, result);
  run(Step::scatter);
  return result;
}

// From the logits, or else from the states of all shards.
Tensor SeveralTargets::state(bool merges) {
  ClassCall call(op_, logits_, options_, context_);
  if (leader_) call.read_rows(kTarget, *leader_, "target");
  Dims shape = call.row_shape();
  shape.push_back(ops::state_fields(op_) + steps_.targets);
  if (merges) {
    if (!options_.shard->states) fail(ErrorKind::value, "a shard needs the states of all shards");
    const View& states = *options_.shard->states;
    Dims stacked = shape;
    stacked.insert(0, states.rank() > 0 ? std::max<std::int64_t>(states.shape()[0], 1) : 1);
    check_same_shape(states, stacked, "states");
    call.read_states(hold(states.slice(-1, {0, ops::state_fields(op_)})));
    bind(kShardsPicked, picked_in(states.select(0, 0)));
    steps_.shards = stacked[0];
    steps_.shard_stride = states.strides()[0];
  }
  Tensor whole = allocate(shape, View::c_strides(shape), call.accumulator(), call.device(), context_);
  call.bind(kStatesOut, buffer_of(whole), call.spread(whole.strides()));
  call.run();
  bind(kPicked, picked_in(whole));
  run(Step::gather);
  return whole;
}

// The state of log_softmax is the start of a loss's.
void SeveralTargets::read_row_state(RowCall& call, const View& state, RowOp op) {
  call.read_states(hold(state.slice(-1, {0, ops::state_fields(op)}).unsqueeze(0)));
}

// Has a call emit over the targets' logits as it would over the whole row.
void SeveralTargets::read_picked(RowCall& call, const View& state, RowOp op) {
  call.fix_accumulator();
  call.read_places(kScores, hold(picked_in(state)), "logits");
  read_scaling(call, options_.temperature, options_.softcap);
  call.settings().empty_is_zero = call_.settings().empty_is_zero;
  read_row_state(call, state, op);
}

Tensor SeveralTargets::logp_from(const View& state, DType dtype) {
  RowCall call(RowOp::log_softmax, hold(picked_in(state)), axis_, call_.accumulator(), context_);
  read_picked(call, state, RowOp::log_softmax);
  Tensor logp =
      allocate(target_.shape(), dense_strides(target_.shape(), target_.strides()), dtype, call.device(), context_);
  call.bind(kOut, buffer_of(logp), logp.strides());
  call.run();
  bind(kLogp, logp);
  return logp;
}

View SeveralTargets::picked_in(const View& state) const {
  const std::int64_t offset = target_.size() == 0 ? 0 : ops::state_fields(op_);
  return state.restrided(target_.shape(), call_.spread(state.strides(), 1), offset);
}

const View& SeveralTargets::bind(TargetSteps::Array array, const View& view) {
  steps_.arrays[array] = {buffer_of(view), view.strides()[axis_], view.strides()};
  return hold(view);
}

void SeveralTargets::bind_rows(TargetSteps::Array array, const View& view) {
  bind(array, view.restrided(steps_.rows, call_.spread(broadcast_strides(view, call_.row_shape(), "an operand"))));
}

// `length` adjacent values for each row.
const View& SeveralTargets::scratch(TargetSteps::Array array, std::int64_t length, DType dtype) {
  Dims shape = call_.row_shape();
  shape.push_back(length);
  const Tensor memory = allocate(shape, View::c_strides(shape), dtype, call_.device(), context_);
  shape = steps_.rows;
  shape[axis_] = length;
  return bind(array, memory.restrided(shape, call_.spread(memory.strides(), 1)));
}

void SeveralTargets::run(Step step) const {
  // On the CPU the leaders are how targets get checked, which an explanation does too.
  if (context_.explanation != nullptr && (step != Step::choose_leader || call_.device().is_cuda())) return;
  TargetSteps steps = steps_;
  steps.step = step;
  const std::int64_t items = steps.rows.product() * steps.items_a_row();
  if (items == 0) return;
  std::vector<Dims*> strides;
  for (RowOperand& array : steps.arrays) {
    if (!array.strides.empty()) strides.push_back(&array.strides);
  }
  sort_and_merge(steps.rows, strides);
  if constexpr (kHasCuda) {
    if (call_.device().is_cuda()) return gpu::run_target_step(steps, items, call_.device(), context_);
  }
  constexpr std::int64_t kBytesATarget = 128;  // as long as a target takes
  host::parallel_for(items, kBytesATarget * std::max<std::int64_t>(steps.targets / steps.items_a_row(), 1),
                     [&](std::int64_t begin, std::int64_t end) {
                       for (std::int64_t item = begin; item < end; ++item) steps(item);
                     });
}

}  // namespace sumexp
