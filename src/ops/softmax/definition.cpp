#include "sumexp/softmax.hpp"

#include "core/checks.hpp"
#include "core/fail.hpp"
#include "scores/options.hpp"

namespace sumexp {
namespace {

struct Function {
  const char* name;
  RowOp op;
  double sign;
};

constexpr Function kSoftmax{"softmax", RowOp::softmax, 1};
constexpr Function kLogSoftmax{"log_softmax", RowOp::log_softmax, 1};
constexpr Function kSoftmin{"softmin", RowOp::softmax, -1};
constexpr Function kSoftmaxBackward{"softmax_backward", RowOp::softmax_backward, 1};
constexpr Function kLogSoftmaxBackward{"log_softmax_backward", RowOp::log_softmax_backward, 1};
constexpr Function kSoftminBackward{"softmin_backward", RowOp::softmax_backward, -1};

DType result_dtype(const View& x, const SoftmaxOptions& options) {
  if (!options.dtype && !is_floating(x.dtype())) {
    fail(ErrorKind::type, "scores of dtype ", x.dtype(), " need a floating-point dtype= for the result");
  }
  const DType dtype = options.dtype.value_or(x.dtype());
  if (!is_floating(dtype)) fail(ErrorKind::type, "dtype must be floating point, not ", dtype);
  return dtype;
}

// A call that has read `x` and what the options say of its scores.
struct ScoredCall : RowCall {
  ScoredCall(RowOp op, const View& x, const SoftmaxOptions& options, const Context& context)
      : RowCall(op, x, options.axis,
                accumulator_for(is_floating(x.dtype()) ? x.dtype() : DType::float64, result_dtype(x, options)),
                context),
        dtype(result_dtype(x, options)) {
    read_places(kScores, floating(x), "x");
    read_scores(*this, options);
  }

  DType dtype;
};

Tensor forward(const Function& function, const View& x, const std::optional<View>& out, const SoftmaxOptions& options,
               const Context& context) {
  return named(function.name, [&] {
    ScoredCall call(function.op, x, options, context);
    call.settings().sign = function.sign;
    Tensor result = call.write_places(out, call.dtype);
    call.run();
    return result;
  });
}

Tensor backward(const Function& function, const View& grad, const Saved& saved, const std::optional<View>& out,
                const SoftmaxOptions& options, const Context& context) {
  return named(function.name, [&] {
    const View& y = saved.y;
    check_floating(y, "y");
    check_floating(grad, "grad");
    check_same_shape(grad, y.shape(), "grad");
    const DType dtype = result_dtype(y, options);
    RowCall call(function.op, y, options.axis, accumulator_for(y.dtype(), dtype), context);
    call.settings().sign = function.sign;
    call.widen_for(grad.dtype());
    call.read_places(kFirst, y, "y");
    call.read_places(kSecond, grad, "grad");
    if (options.softcap) {
      if (!saved.x) fail(ErrorKind::value, "x is needed with softcap");
      check_same_shape(*saved.x, y.shape(), "x");
      call.widen_for(saved.x->dtype());
      call.read_places(kScores, call.floating(*saved.x), "x");
    }
    read_scores(call, options);
    Tensor result = call.write_places(out, dtype);
    call.run();
    return result;
  });
}

}  // namespace

Tensor softmax(const View& x, const SoftmaxOptions& options, const Context& context) {
  return forward(kSoftmax, x, {}, options, context);
}
Tensor log_softmax(const View& x, const SoftmaxOptions& options, const Context& context) {
  return forward(kLogSoftmax, x, {}, options, context);
}
Tensor softmin(const View& x, const SoftmaxOptions& options, const Context& context) {
  return forward(kSoftmin, x, {}, options, context);
}
void softmax(const View& x, const View& out, const SoftmaxOptions& options, const Context& context) {
  forward(kSoftmax, x, out, options, context);
}
void log_softmax(const View& x, const View& out, const SoftmaxOptions& options, const Context& context) {
  forward(kLogSoftmax, x, out, options, context);
}
void softmin(const View& x, const View& out, const SoftmaxOptions& options, const Context& context) {
  forward(kSoftmin, x, out, options, context);
}

Tensor softmax_backward(const View& grad, const Saved& saved, const SoftmaxOptions& options, const Context& context) {
  return backward(kSoftmaxBackward, grad, saved, {}, options, context);
}
Tensor log_softmax_backward(const View& grad, const Saved& saved, const SoftmaxOptions& options,
                            const Context& context) {
  return backward(kLogSoftmaxBackward, grad, saved, {}, options, context);
}
Tensor softmin_backward(const View& grad, const Saved& saved, const SoftmaxOptions& options, const Context& context) {
  return backward(kSoftminBackward, grad, saved, {}, options, context);
}
void softmax_backward(const View& grad, const Saved& saved, const View& out, const SoftmaxOptions& options,
                      const Context& context) {
  backward(kSoftmaxBackward, grad, saved, out, options, context);
}
void log_softmax_backward(const View& grad, const Saved& saved, const View& out, const SoftmaxOptions& options,
                          const Context& context) {
  backward(kLogSoftmaxBackward, grad, saved, out, options, context);
}
void softmin_backward(const View& grad, const Saved& saved, const View& out, const SoftmaxOptions& options,
                      const Context& context) {
  backward(kSoftminBackward, grad, saved, out, options, context);
}

Tensor logsumexp(const View& x, const SoftmaxOptions& options, const Context& context) {
  return named("logsumexp", [&] {
    ScoredCall call(RowOp::logsumexp, x, options, context);
    Tensor result = call.write_rows(kResult, call.dtype, options.keepdims);
    call.run();
    return result;
  });
}

Tensor logsumexp_backward(const View& grad, const View& x, const SoftmaxOptions& options, const Context& context) {
  return named("logsumexp_backward", [&] {
    check_floating(x, "x");
    check_floating(grad, "grad");
    ScoredCall call(RowOp::logsumexp, x, options, context);
    call.settings().empty_is_zero = true;
    call.read_rows(kUpstream, grad, "grad", options.keepdims);
    Tensor result = call.write_places({}, x.dtype());
    call.run();
    return result;
  });
}

TopK topk_softmax(const View& x, const Selection& selection, const SoftmaxOptions& options, const Context& context) {
  return named("topk_softmax", [&] {
    ScoredCall call(RowOp::log_softmax, x, options, context);
    const std::int64_t width = x.shape()[call.single_axis("top-k")];
    if (selection.k < 0 || selection.k > width) {
      fail(ErrorKind::value, "k = ", selection.k, " is out of range for rows of ", width);
    }
    TopK top{call.write_along_axis(kResult, call.dtype, selection.k),
             call.write_along_axis(kSecondResult, DType::int64, selection.k)};
    call.select_top(selection);
    return top;
  });
}

}  // namespace sumexp
