#include "sumexp/linear_head.hpp"

#include <algorithm>
#include <cmath>

#include "core/checks.hpp"
#include "core/fail.hpp"
#include "head/head_call.hpp"
#include "rows/row_call.hpp"
#include "sumexp/storage.hpp"
#include "tensor/map_call.hpp"

namespace sumexp {
namespace {

// As `named`, for an operation whose errors may come from the loss of the same name without "linear_".
template <class Body>
auto named_head(const std::string& name, Body&& body) {
  try {
    return body();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    const bool is_inner = message.starts_with("cross_entropy") || message.starts_with("token_logprobs");
    fail(error.kind(), name, ": ", is_inner ? message.substr(message.find(' ') + 1) : message);
  }
}

bool wants_any(const HeadWanted& wanted) { return wanted.hidden || wanted.weight || wanted.bias; }

// A loss's inputs and results that have one value for each token, and their parts for a chunk.
template <class Options>
class TokenLoss : public HeadLoss {
 protected:
  TokenLoss(const HeadCall& call, const View& target, const Options& options)
      : context_(call.context()), target_(call.flat_targets(target, "target")), options_(options) {
    if (options.axis != -1 || options.shard) fail(ErrorKind::value, "the options' axis and shard must stay unset");
    if (target_.rank() == 0) target_ = target_.unsqueeze(0);
    if (const View* array = options.temperature.array()) temperature_ = call.flat(*array, "temperature");
  }

  static View part(const View& values, const HeadChunk& chunk) {
    return values.rank() == 0 ? values : values.slice(0, chunk.rows);
  }
  [[nodiscard]] View target(const HeadChunk& chunk) const { return part(target_, chunk); }
  [[nodiscard]] Options options(const HeadChunk& chunk) const {
    Options options = options_;
    if (temperature_) options.temperature = part(*temperature_, chunk);
    options.shard = chunk.shard;
    return options;
  }
  // `results` are dense.
  void keep(const View& values, const View& results, const HeadChunk& chunk) const {
    const Dims shape = values.rank() == 2 ? target_.shape() : Dims{results.size()};
    copy_elements(values, part(results.restrided(shape, View::c_strides(shape)), chunk), context_);
  }

  const Context& context_;

 private:
  Tensor target_;
  std::optional<Tensor> temperature_;
  Options options_;
};

LossOptions for_each_row(LossOptions options) {
  if (options.class_weight) fail(ErrorKind::value, "class_weight must stay unset");
  options.reduction = Reduction::none;
  options.normalizer.reset();
  return options;
}

struct HeadCrossEntropy : TokenLoss<LossOptions> {
  HeadCrossEntropy(const HeadCall& call, const View& target, const LossOptions& options)
      : TokenLoss(call, target, for_each_row(options)) {}

  [[nodiscard]] Tensor own_state(const HeadChunk& chunk) const override {
    return cross_entropy_state(chunk.logits, target(chunk), options(chunk), context_);
  }
  [[nodiscard]] Tensor merged_state(const HeadChunk& chunk) const override {
    return merge_cross_entropy_states(chunk.logits, target(chunk), options(chunk), context_);
  }
  void finish(const HeadChunk& chunk, bool with_values, bool with_gradient) const override {
    const View& logits = chunk.logits;
    if (!with_gradient) {
      if (with_values) keep(cross_entropy(logits, target(chunk), options(chunk), context_), losses.value(), chunk);
      return;
    }
    const LossAndGradient both = cross_entropy_with_gradient(part(upstream.value(), chunk), logits, target(chunk),
                                                             options(chunk), {logits}, context_);
    if (with_values) keep(both.loss, losses.value(), chunk);
  }

  std::optional<Tensor> upstream;
  std::optional<Tensor> losses;
};

struct HeadLogprobs : TokenLoss<LogprobOptions> {
  HeadLogprobs(const HeadCall& call, const View& target, const LogprobOptions& options)
      : TokenLoss(call, target, options) {}

  [[nodiscard]] Tensor own_state(const HeadChunk& chunk) const override {
    return token_logprobs_state(chunk.logits, target(chunk), options(chunk), context_);
  }
  [[nodiscard]] Tensor merged_state(const HeadChunk& chunk) const override {
    return merge_token_logprobs_states(chunk.logits, target(chunk), options(chunk), context_);
  }
  void finish(const HeadChunk& chunk, bool with_values, bool with_gradient) const override {
    if (with_values) {
      const TokenLogprobs values = token_logprobs(chunk.logits, target(chunk), options(chunk), context_);
      keep(values.logp, logp.value(), chunk);
      if (values.entropy) keep(*values.entropy, entropy.value(), chunk);
    }
    if (!with_gradient) return;
    token_logprobs_backward(part(logp.value(), chunk), entropy ? std::optional(part(*entropy, chunk)) : std::nullopt,
                            chunk.logits, target(chunk), options(chunk), {chunk.logits}, context_);
  }

  // The results going forward, and their gradients going backward.
  std::optional<Tensor> logp;
  std::optional<Tensor> entropy;
};

Tensor scalar(double value, const HeadCall& call, Device device) {
  return add(zeros({}, DType::float64, device, call.context()), value, call.context());
}

// What the sum of the rows' losses is divided by, as a float64 scalar on the device.
Tensor divisor_of(const HeadCall& call, const View& target, const LossOptions& options) {
  const Context& context = call.context();
  if (options.normalizer) {
    if (options.reduction != Reduction::mean) fail(ErrorKind::value, "normalizer needs the mean reduction");
    if (const View* array = options.normalizer->array()) {
      check_device(*array, target.device(), "normalizer");
      if (array->size() != 1) fail(ErrorKind::value, "normalizer must be a scalar, not of shape ", array->shape());
      return astype(array->restrided({}, {}), DType::float64, context);
    }
    const double number = options.normalizer->number();
    if (!(number >= 0 && std::isfinite(number))) {
      fail(ErrorKind::value, "normalizer must be finite and not negative, not ", number);
    }
    return scalar(number, call, target.device());
  }
  if (options.reduction != Reduction::mean) return scalar(1, call, target.device());
  return sum_to(astype(not_equal(target, options.ignore_index, context), DType::float64, context), {}, context);
}

Tensor reduce(const Tensor& losses, const View& divisor, const LossOptions& options, const Context& context) {
  if (options.reduction == Reduction::none) return losses;
  RowCall sum(RowOp::sum, losses, Axes::all(), losses.dtype(), context);
  sum.settings().divisor = buffer_of(divisor);
  sum.settings().empty_is_zero = options.normalizer.has_value();
  sum.read_places(kFirst, losses, "losses");
  Tensor loss = sum.write_rows(kResult, losses.dtype());
  sum.run();
  return loss;
}

// Divided by the number of tokens, a float16 gradient of the logits would round to zero. So it is taken this much
// larger, which leaves room for temperatures in an array down to 1/200.
double float16_headroom(const LossOptions& options) {
  const double temperature = options.temperature.array() != nullptr ? 1 : options.temperature.number();
  return temperature > 0 ? std::exp2(8 + std::floor(std::log2(temperature))) : 1;
}

LinearLoss forward(const LinearHead& head, const View& target, const LossOptions& options, const HeadWanted& wanted,
                   const Context& context) {
  HeadCall call(head, target, context);
  HeadCrossEntropy loss(call, target, options);
  const Tensor divisor = divisor_of(call, target, options);
  const Tensor losses = loss.losses.emplace(call.new_values());
  HeadSaved saved;
  if (!wants_any(wanted) || options.reduction == Reduction::none || !call.can_take_early(wanted)) {
    saved.states = call.take_values(loss, wants_any(wanted));
  } else if (call.dtype() != DType::float16) {
    loss.upstream = divide(1, divisor, context);
    saved.unit_gradients = call.take_early_gradients(loss, wanted);
  } else {
    const double headroom = float16_headroom(options);
    loss.upstream = scalar(headroom, call, target.device());
    // With every target ignored, the gradients are zeros, and stay so.
    const Tensor factor = divide(1 / headroom, add(divisor, equal(divisor, 0, context), context), context);
    saved.unit_gradients = scale_gradients(call.take_early_gradients(loss, wanted), factor, head, false, context);
  }
  return {reduce(losses, divisor, options, context), saved};
}

}  // namespace

LinearLoss linear_cross_entropy(const LinearHead& head, const View& target, const LossOptions& options,
                                const HeadWanted& wanted, const Context& context) {
  return named_head("linear_cross_entropy", [&] { return forward(head, target, options, wanted, context); });
}

HeadGradients linear_cross_entropy_backward(const View& grad, const LinearHead& head, const View& target,
                                            const LossOptions& options, const HeadWanted& wanted,
                                            const HeadSaved& saved, const Context& context) {
  return named_head("linear_cross_entropy_backward", [&] {
    const HeadGradients& early = saved.unit_gradients;
    if (early.hidden || early.weight || early.bias) return scale_gradients(early, grad, head, true, context);
    check_floating(grad, "grad");
    if (options.reduction != Reduction::none) check_same_shape(grad, {}, "grad");
    HeadCall call(head, target, context);
    HeadCrossEntropy loss(call, target, options);
    loss.upstream = divide(call.flat(grad, "grad"), divisor_of(call, target, options), context);
    return call.take_gradients(loss, wanted, saved.states);
  });
}

LinearLogprobs linear_token_logprobs(const LinearHead& head, const View& target, const LogprobOptions& options,
                                     const HeadWanted& wanted, const Context& context) {
  return named_head("linear_token_logprobs", [&] {
    HeadCall call(head, target, context, true);
    HeadLogprobs loss(call, target, options);
    LinearLogprobs result{{loss.logp.emplace(empty(target.shape(), call.accumulator(), target.device(), context)), {}},
                          {}};
    if (options.return_entropy) result.entropy = loss.entropy = call.new_values();
    result.saved.states = call.take_values(loss, wants_any(wanted));
    return result;
  });
}

HeadGradients linear_token_logprobs_backward(const View& logp_grad, const std::optional<View>& entropy_grad,
                                             const LinearHead& head, const View& target, const LogprobOptions& options,
                                             const HeadWanted& wanted, const HeadSaved& saved, const Context& context) {
  return named_head("linear_token_logprobs_backward", [&] {
    HeadCall call(head, target, context, true);
    HeadLogprobs loss(call, target, options);
    loss.logp = call.flat_targets(logp_grad, "grad");
    if (entropy_grad) loss.entropy = call.flat(*entropy_grad, "grad");
    return call.take_gradients(loss, wanted, saved.states);
  });
}

}  // namespace sumexp
