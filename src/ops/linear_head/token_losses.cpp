#include "ops/linear_head/token_losses.hpp"

#include "head/token_steps.hpp"
#include "ops/token_logprobs/several_targets.hpp"
#include "rows/row_ops.hpp"
#include "runtime/devices.hpp"
#include "sumexp/storage.hpp"
#include "tensor/map_call.hpp"

namespace sumexp {

template <class Loss>
TokenLoss<Loss>::TokenLoss(const KeptTokens& tokens, HeadShard shard, View target, const Options& options,
                           bool keeps_moments)
    : tokens_(tokens),
      shard_(std::move(shard)),
      target_(std::move(target)),
      options_(options),
      keeps_moments_(keeps_moments) {
  if (const View* array = options.temperature.array()) temperature_ = tokens.take(*array);
}

template <class Loss>
Loss TokenLoss<Loss>::over(const HeadChunk& chunk, const Slice& fields) const {
  Loss loss{chunk.logits, part(target_, chunk), options_};
  if (temperature_) loss.options.temperature = part(*temperature_, chunk);
  if constexpr (requires { loss.keeps_moments; }) loss.keeps_moments = keeps_moments_;
  loss.options.shard = chunk.shard;
  if (chunk.shard && chunk.shard->states) loss.options.shard->states = chunk.shard->states->slice(-1, fields);
  return loss;
}

template <class Loss>
void TokenLoss<Loss>::read_upstream(ClassCall& call, const HeadChunk& chunk) const {
  if (upstream && upstream->rank() < 2) call.read_upstream(kUpstream, part(*upstream, chunk));
  if (entropy_upstream) call.read_upstream(kSecondUpstream, part(*entropy_upstream, chunk));
}

template <class Loss>
RowCall TokenLoss<Loss>::row_call(const HeadChunk& chunk) const {
  ClassCall call = over(chunk).check(tokens_.context(), false);
  call.fix_accumulator(chunk.logits.dtype());
  read_upstream(call, chunk);
  return call;
}

template <class Loss>
void TokenLoss<Loss>::run(ClassCall& call, const HeadChunk& chunk, bool with_values,
                          const std::optional<View>& gradient) const {
  if (with_values) call.write_rows(kResult, part(values.value(), chunk));
  if (with_values && entropy) call.write_rows(kSecondResult, part(*entropy, chunk));
  if (gradient) read_upstream(call, chunk);
  if (gradient) call.write_places(kOut, *gradient);
  if (with_values || gradient) call.run();
}

template <class Loss>
Tensor TokenLoss<Loss>::temperature_gradient(const View& states) {
  const Context& context = tokens_.context();
  const Device device = states.device();
  const std::int64_t count = tokens_.count();
  HeadChunk chunk = chunk_without_logits({0, count}, states.dtype(), device, {0, shard_.classes, states.unsqueeze(0)});
  values = empty(target_.shape(), states.dtype(), device, context);
  entropy.reset();
  finish(chunk, true, {});
  const RowCall call = row_call(chunk);
  const RowProblem& problem = call.task().problem;
  Tensor gradient = empty({count}, states.dtype(), device, context);
  const auto take = [&]<class T>(T) {
    const TemperatureGradient<T> step{TokenRows(problem),
                                      ops::constants_for<T>(problem),
                                      TokenStates<T>(states),
                                      TokenValues(target_),
                                      TokenValues(values.value()),
                                      TokenValues(upstream.value()),
                                      static_cast<T*>(gradient.data())};
    if constexpr (kHasCuda) {
      if (device.is_cuda()) return gpu::take_temperature_gradient(step, device, context);
    }
    for (std::int64_t token = 0; token < count; ++token) step(token);
  };
  states.dtype() == DType::float64 ? take(double{}) : take(float{});
  return gradient;
}

template class TokenLoss<CrossEntropy>;
template class TokenLoss<Logprobs>;

HeadCrossEntropy::HeadCrossEntropy(const KeptTokens& tokens, const HeadShard& shard, const View& target,
                                   const LossOptions& options, bool keeps_moments)
    : TokenLoss(tokens, shard, target, options, keeps_moments),
      op_(options.label_smoothing == 0 ? RowOp::cross_entropy : RowOp::soft_cross_entropy) {
  options_.reduction = Reduction::none;
  options_.normalizer.reset();
  // The state of a plain cross-entropy is the start of the moments. That of a smoothed one follows them.
  const int first = keeps_moments && op_ != RowOp::cross_entropy ? ops::state_fields(RowOp::token_moments) : 0;
  own_fields_ = {first, first + ops::state_fields(op_)};
}

std::int64_t HeadCrossEntropy::state_fields() const {
  return std::max<std::int64_t>(own_fields_.stop.value(), keeps_moments_ ? ops::state_fields(RowOp::token_moments) : 0);
}

std::optional<HeadLoss::RowOps> HeadCrossEntropy::row_ops() const {
  if (own_fields_.start > 0) return std::nullopt;
  return RowOps{keeps_moments_ ? RowOp::token_moments : op_, op_};
}

Tensor HeadCrossEntropy::states(const HeadChunk& chunk) const {
  const auto states_of = [&](RowOp op) { return whole_states(row_call(chunk).as(op), {}, shard_.gather); };
  if (const std::optional<RowOps> one = row_ops()) return states_of(one->fold);
  const Context& context = tokens_.context();
  Tensor both = empty({chunk.logits.shape()[0], state_fields()}, chunk.logits.dtype(), chunk.logits.device(), context);
  copy_elements(states_of(RowOp::token_moments), both.slice(1, {0, own_fields_.start}), context);
  copy_elements(states_of(op_), both.slice(1, own_fields_), context);
  return both;
}

void HeadCrossEntropy::finish(const HeadChunk& chunk, bool with_values, const std::optional<View>& gradient) const {
  const CrossEntropy loss = over(chunk, own_fields_);
  ClassCall call = loss.check(tokens_.context());
  run(call, chunk, with_values, gradient);
}

std::int64_t HeadLogprobs::state_fields() const {
  return ops::state_fields(op()) + (has_several_targets() ? target_.shape()[1] : 0);
}

std::optional<HeadLoss::RowOps> HeadLogprobs::row_ops() const {
  if (has_several_targets()) return std::nullopt;
  return RowOps{op(), entropy_upstream ? RowOp::token_entropy : RowOp::cross_entropy};
}

Tensor HeadLogprobs::states(const HeadChunk& chunk) const {
  if (!has_several_targets()) return whole_states(row_call(chunk), {}, shard_.gather);
  Logprobs loss = over(chunk);
  Tensor own = loss.state(false, tokens_.context());
  if (!shard_.gather) return own;
  loss.options.shard.value().states = shard_.gather(own);
  return loss.state(true, tokens_.context());
}

void HeadLogprobs::finish(const HeadChunk& chunk, bool with_values, const std::optional<View>& gradient) const {
  const Logprobs loss = over(chunk);
  ClassCall call = loss.check(tokens_.context());
  if (!has_several_targets()) return run(call, chunk, with_values, gradient);
  const auto any_part = [&](const std::optional<Tensor>& per_token) {
    return per_token ? std::optional(part(*per_token, chunk)) : std::nullopt;
  };
  if (with_values) {
    ClassCall for_values = call;
    SeveralTargets(loss, for_values).values(part(values.value(), chunk), any_part(entropy));
  }
  if (!gradient) return;
  loss.read_grads(call, part(upstream.value(), chunk), any_part(entropy_upstream));
  SeveralTargets(loss, call).gradient(part(upstream.value(), chunk), any_part(entropy_upstream), *gradient);
}

}  // namespace sumexp
