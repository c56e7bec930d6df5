#include <cmath>

#include "core/checks.hpp"
#include "core/fail.hpp"
#include "rows/class_call.hpp"
#include "scores/options.hpp"

namespace sumexp {
namespace {

RowOp op_for(const View& target, const LossOptions& options) {
  const bool is_soft = is_floating(target.dtype()) || options.label_smoothing != 0;
  return is_soft ? RowOp::soft_cross_entropy : RowOp::cross_entropy;
}

class CrossEntropyCall : public ClassCall {
 public:
  CrossEntropyCall(const View& logits, const View& target, const LossOptions& options, const Context& context)
      : ClassCall(op_for(target, options), logits, options, context),
        options_(options),
        context_(context),
        has_probabilities_(is_floating(target.dtype())) {
    if (!(options.label_smoothing >= 0 && options.label_smoothing <= 1)) {
      fail(ErrorKind::value, "label_smoothing must be from 0 to 1, not ", options.label_smoothing);
    }
    if (!(options.z_loss >= 0 && std::isfinite(options.z_loss))) {
      fail(ErrorKind::value, "z_loss must be finite and not negative, not ", options.z_loss);
    }
    settings().label_smoothing = options.label_smoothing;
    settings().z_loss = options.z_loss;
    if (has_probabilities_) {
      check_same_shape(target, logits.shape(), "target of probabilities");
      widen_for(target.dtype());
      read_places(kFirst, target, "target");
    } else {
      read_targets(*this, target);
    }
    if (options.class_weight) {
      if (options.class_weight->dtype() == DType::float64) widen_for(DType::float64);
      read_class_weight(floating(*options.class_weight), op_for(target, options));
    }
    if (options.normalizer) read_normalizer(*options.normalizer);
  }

  void read_grad(const View& grad) {
    if (options_.reduction != Reduction::none) check_same_shape(grad, {}, "grad");
    read_upstream(kUpstream, grad);
  }

  void compute() {
    read_shard_states();
    if (options_.reduction == Reduction::mean && !options_.normalizer) {
      if (has_probabilities_) {
        settings().factor = 1 / static_cast<double>(row_shape().product());
      } else {
        divisor_ = divide_by_target_weight();
      }
    }
    run();
  }

  [[nodiscard]] const std::optional<Tensor>& divisor() const { return divisor_; }

  Tensor compute_rows() {
    Tensor losses = write_rows(kResult, options_.reduction == Reduction::none ? result_dtype() : accumulator());
    compute();
    return losses;
  }

  Tensor reduce(const Tensor& losses) {
    if (options_.reduction == Reduction::none) return losses;
    const View flat = losses.restrided({losses.size()}, {1});
    RowCall sum(RowOp::sum, flat, 0, accumulator(), context_);
    sum.settings().factor = settings().factor;
    sum.settings().divisor = settings().divisor;
    sum.settings().empty_is_zero = options_.normalizer.has_value();
    sum.read_places(kFirst, flat, "losses");
    Tensor loss = sum.write_rows(kResult, result_dtype());
    sum.run();
    return loss;
  }

 private:
  void read_class_weight(const View& weight, RowOp op) {
    check_same_shape(weight, {settings().classes}, "class_weight");
    read_aside(weight, "class_weight");
    const std::int64_t stride = weight.strides()[0];
    settings().class_weight = buffer_of(weight);
    settings().class_weight_stride = stride;
    if (op != RowOp::soft_cross_entropy || weight.size() == 0) return;
    const View own = weight.restrided({}, {}, settings().first_class * stride);
    bind(kSecond, buffer_of(own), spread(Dims(), stride));
  }

  void read_normalizer(const Numbers& normalizer) {
    if (options_.reduction != Reduction::mean) fail(ErrorKind::value, "normalizer needs the mean reduction");
    if (const View* array = normalizer.array()) {
      if (array->size() != 1) fail(ErrorKind::value, "normalizer must be a scalar, not of shape ", array->shape());
      read_aside(*array, "normalizer");
      settings().divisor = buffer_of(floating(*array));
    } else {
      const double number = normalizer.number();
      if (!(number >= 0 && std::isfinite(number))) {
        fail(ErrorKind::value, "normalizer must be finite and not negative, not ", number);
      }
      settings().factor = 1 / number;
    }
  }

  const LossOptions& options_;
  const Context& context_;
  bool has_probabilities_;
  std::optional<Tensor> divisor_;
};

}  // namespace

Tensor cross_entropy(const View& logits, const View& target, const LossOptions& options, const Context& context) {
  return named("cross_entropy", [&] {
    CrossEntropyCall call(logits, target, options, context);
    return call.reduce(call.compute_rows());
  });
}

Tensor cross_entropy_backward(const View& grad, const View& logits, const View& target, const LossOptions& options,
                              const Destination& destination, const Context& context) {
  return named("cross_entropy_backward", [&] {
    CrossEntropyCall call(logits, target, options, context);
    call.read_grad(grad);
    call.settings().skip_if_unit_upstream = destination.holds_unit_gradient && grad.rank() == 0;
    if (const View* unit = destination.unit.array()) {
      check_same_shape(*unit, {}, "unit");
      call.read_upstream(kSecondUpstream, *unit);
    } else {
      call.settings().unit_upstream = destination.unit.number();
    }
    Tensor gradient = call.write_gradient(destination);
    call.compute();
    return gradient;
  });
}

LossAndGradient cross_entropy_with_gradient(const std::optional<View>& grad, const View& logits, const View& target,
                                            const LossOptions& options, const Destination& destination,
                                            const Context& context) {
  return named("cross_entropy", [&] {
    CrossEntropyCall call(logits, target, options, context);
    if (grad) call.read_grad(*grad);
    Tensor gradient = call.write_gradient(destination);
    const Tensor rows = call.compute_rows();
    if (destination.row_losses != nullptr) *destination.row_losses = rows;
    return LossAndGradient{call.reduce(rows), std::move(gradient), call.divisor()};
  });
}

Tensor cross_entropy_state(const View& logits, const View& target, const LossOptions& options, const Context& context) {
  return named("cross_entropy", [&] { return CrossEntropyCall(logits, target, options, context).own_state(); });
}

Tensor merge_cross_entropy_states(const View& logits, const View& target, const LossOptions& options,
                                  const Context& context) {
  return named("cross_entropy", [&] { return CrossEntropyCall(logits, target, options, context).merged_state(); });
}

}  // namespace sumexp
