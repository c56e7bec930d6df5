#include "ops/token_logprobs/several_targets.hpp"

#include "core/layout.hpp"
#include "rows/row_ops.hpp"
#include "runtime/cpu/threads.hpp"
#include "runtime/devices.hpp"
#include "scores/options.hpp"

namespace sumexp {

using enum TargetSteps::Array;
using Step = TargetSteps::Step;

SeveralTargets::SeveralTargets(const Logprobs& given, ClassCall& checked)
    : target_(given.target),
      options_(given.options),
      call_(checked),
      op_(checked.task().problem.op),
      axis_(checked.single_axis("the class dimension")) {
  steps_.rows = call_.shape();
  steps_.width = std::exchange(steps_.rows[axis_], 1);
  steps_.targets = target_.shape()[axis_];
  steps_.settings = call_.settings();
  bind(kTargets, target_);
  bind(kLogits, given.logits);
  if (options_.mask) bind(kClassMask, options_.mask->broadcast_to(call_.shape()));
  if (steps_.targets == 0) return;
  call_.read_rows(kTarget, scratch(kLeader, 1, DType::int64).select(axis_, 0), "target");
  run(Step::choose_leader);
}

void SeveralTargets::write_state(const View& state, bool merges) {
  if (merges) {
    const View& states = states_of(options_.shard.value());
    bind(kShardsPicked, picked_in(states.select(0, 0)));
    steps_.shards = states.shape()[0];
    steps_.shard_stride = states.strides()[0];
  }
  RowCall folding = call_;
  folding.write_rows(kStatesOut, state);
  folding.run();
  bind(kPicked, picked_in(state));
  run(Step::gather);
}

void SeveralTargets::values(const View& logp, const std::optional<View>& entropy) {
  const View state = whole_state();
  write_logp(state, logp);
  run(Step::zero_ignored);
  if (!entropy) return;
  call_.read_states(state.unsqueeze(0), steps_.targets);
  call_.write_rows(kResult, scratch(kRowSum, 1, entropy->dtype()).select(axis_, 0));  // the leader's, unused
  call_.write_rows(kSecondResult, *entropy);
  call_.run();
}

void SeveralTargets::gradient(const View& logp_grad, const std::optional<View>& entropy_grad, const View& result) {
  bind(kLogpGrad, logp_grad.broadcast_to(target_.shape()));
  const View row_sum = scratch(kRowSum, 1, DType::float64).select(axis_, 0);
  scratch(kClassSum, steps_.targets, DType::float64);
  scratch(kHashTable, 2 * steps_.targets, DType::int64);
  run(Step::sum_upstream);
  const View state = whole_state();
  write_logp(state, scratch(kLogp, steps_.targets, call_.accumulator()));

  // The dense pass, first over the targets' logits alone, where it keeps the accumulator's precision.
  RowCall dense = over_picked(state, op_);
  dense.read_rows(kUpstream, row_sum, "grad");
  dense.settings().result_sign = -1;
  if (entropy_grad) {
    dense.read_rows(kSecondUpstream, *entropy_grad, "grad");
    dense.write_rows(kSecondResult, scratch(kEntropy, 1, call_.accumulator()), true);
    bind_rows(kEntropyGrad, *entropy_grad);
  }
  dense.run_into(scratch(kDense, steps_.targets, call_.accumulator()));
  call_.read_rows(kUpstream, row_sum, "grad");
  call_.read_states(state.unsqueeze(0), steps_.targets);
  call_.run_into(result);
  if (const View* array = options_.temperature.array()) bind_rows(kTemperatures, call_.floating(*array));
  bind_rows(kAtPeak, state.select(-1, 1));
  bind(kGradient, result);
  run(Step::scatter);
}

View SeveralTargets::whole_state() {
  Dims shape = call_.row_shape();
  shape.push_back(ops::state_fields(op_) + steps_.targets);
  View state = allocate(shape, View::c_strides(shape), call_.accumulator(), call_.device(), call_.context());
  write_state(state, options_.shard.has_value());
  return state;
}

// A call that emits over the targets' logits as it would over the whole row. The state of log_softmax is the start of
// a loss's.
RowCall SeveralTargets::over_picked(const View& state, RowOp op) const {
  RowCall call(op, picked_in(state), axis_, call_.accumulator(), call_.context());
  call.fix_accumulator(call_.accumulator());
  call.read_places(kScores, picked_in(state), "logits");
  read_scaling(call, options_.temperature, options_.softcap);
  call.settings().empty_is_zero = options_.mask.has_value();
  call.read_states(state.unsqueeze(0), state.shape()[state.rank() - 1] - ops::state_fields(op));
  return call;
}

void SeveralTargets::write_logp(const View& state, const View& logp) {
  over_picked(state, RowOp::log_softmax).run_into(bind(kLogp, logp));
}

View SeveralTargets::picked_in(const View& state) const {
  const std::int64_t offset = target_.size() == 0 ? 0 : ops::state_fields(op_);
  return state.restrided(target_.shape(), call_.spread(state.strides(), 1), offset);
}

const View& SeveralTargets::bind(TargetSteps::Array array, const View& view) {
  steps_.arrays[array] = {buffer_of(view), view.strides()[axis_], view.strides()};
  return held_.emplace_back(view);
}

void SeveralTargets::bind_rows(TargetSteps::Array array, const View& view) {
  bind(array, view.restrided(steps_.rows, call_.spread(broadcast_strides(view, call_.row_shape(), "an operand"))));
}

// `length` adjacent values for each row.
const View& SeveralTargets::scratch(TargetSteps::Array array, std::int64_t length, DType dtype) {
  Dims shape = call_.row_shape();
  shape.push_back(length);
  const Tensor memory = allocate(shape, View::c_strides(shape), dtype, call_.device(), call_.context());
  shape = steps_.rows;
  shape[axis_] = length;
  return bind(array, memory.restrided(shape, call_.spread(memory.strides(), 1)));
}

void SeveralTargets::run(Step step) const {
  if (call_.context().explanation != nullptr) return;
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
    if (call_.device().is_cuda()) return gpu::run_target_step(steps, items, call_.device(), call_.context());
  }
  constexpr std::int64_t kBytesATarget = 128;  // a copy of this many takes as long as one target
  host::parallel_for(items, kBytesATarget * std::max<std::int64_t>(steps.targets / steps.items_a_row(), 1),
                     [&](std::int64_t begin, std::int64_t end) {
                       for (std::int64_t item = begin; item < end; ++item) steps(item);
                     });
}

}  // namespace sumexp
