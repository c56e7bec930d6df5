#include "core/checks.hpp"
#include "scores/scored.hpp"

namespace sumexp {
namespace {

using namespace table;

struct Variant {
  const char* name;
  const char* backward;
  RowOp op;
  RowOp backward_op;
  double sign;
};

constexpr Variant kSoftmax{"softmax", "softmax_backward", RowOp::softmax, RowOp::softmax_backward, 1};
constexpr Variant kSoftmin{"softmin", "softmin_backward", RowOp::softmax, RowOp::softmax_backward, -1};
constexpr Variant kLog{"log_softmax", "log_softmax_backward", RowOp::log_softmax, RowOp::log_softmax_backward, 1};

// The sink's gradient is minus the product of two values a row, which the two passes save if asked: the sink's
// probability, and the sum that the backward formula subtracts.
struct WithSink : Scored {
  bool saves_for_sink = false;

  void infer(Results& results) const { results.declare(like(x, dtype())); }
  void run(RowCall& call, Results& results) const {
    if (saves_for_sink) {
      results.saved = {{"for_sink", rows_of(x, options.axis, call.accumulator()).allocate(call.context())}};
      call.write_rows(kResult, *results.saved[0].tensor);
    }
    call.run_into(results[0]);
  }
};

template <const Variant& kVariant>
struct Forward : WithSink {
  static constexpr Traits kTraits{kVariant.name, kVariant.backward, {"x"}};

  void list(const Visitor& each) {
    Scored::list(each);
    each({"saves_for_sink", &saves_for_sink, Role::plain, kInternal});
  }
  RowCall check(const Context& context) const {
    RowCall call = read(kVariant.op, context);
    call.settings().sign = kVariant.sign;
    return call;
  }
};

// Its rows are those of the forward call's result.
template <const Variant& kVariant>
struct Backward : WithSink {
  static constexpr Traits kTraits{kVariant.backward};
  View grad = unset();
  std::optional<View> input = {};

  void list(const Visitor& each) {
    each({"grad", &grad, Role::upstream});
    each({"y", &x, Role::scores});
    each({"x", &input});
    list_scores(each, options);
    each({"saves_for_sink", &saves_for_sink, Role::plain, kInternal});
  }
  RowCall check(const Context& context) const {
    const View& y = x;
    check_floating(y, "y");
    check_floating(grad, "grad");
    check_same_shape(grad, y.shape(), "grad");
    RowCall call(kVariant.backward_op, y, options.axis, accumulator_for(y.dtype(), dtype()), context);
    call.settings().sign = kVariant.sign;
    call.widen_for(grad.dtype());
    call.read_places(kFirst, y, "y");
    call.read_places(kSecond, grad, "grad");
    if (options.softcap) {
      if (!input) fail(ErrorKind::value, "x is needed with softcap");
      check_same_shape(*input, y.shape(), "x");
      call.widen_for(input->dtype());
      call.read_places(kScores, call.floating(*input), "x");
    }
    read_scores(call, options);
    return call;
  }
};

const Entries<Forward<kSoftmax>, Forward<kLog>, Forward<kSoftmin>, Backward<kSoftmax>, Backward<kLog>,
              Backward<kSoftmin>>
    kEntries;

}  // namespace

Tensor softmax(const View& x, const SoftmaxOptions& options, const Context& context) {
  return call(Forward<kSoftmax>{{{x, options}}}, context)[0];
}
void softmax(const View& x, const View& out, const SoftmaxOptions& options, const Context& context) {
  call(Forward<kSoftmax>{{{x, options}}}, context, out);
}
Tensor softmax_backward(const View& grad, const Saved& saved, const SoftmaxOptions& options, const Context& context) {
  return call(Backward<kSoftmax>{{{saved.y, options}}, grad, saved.x}, context)[0];
}
void softmax_backward(const View& grad, const Saved& saved, const View& out, const SoftmaxOptions& options,
                      const Context& context) {
  call(Backward<kSoftmax>{{{saved.y, options}}, grad, saved.x}, context, out);
}

Tensor log_softmax(const View& x, const SoftmaxOptions& options, const Context& context) {
  return call(Forward<kLog>{{{x, options}}}, context)[0];
}
void log_softmax(const View& x, const View& out, const SoftmaxOptions& options, const Context& context) {
  call(Forward<kLog>{{{x, options}}}, context, out);
}
Tensor log_softmax_backward(const View& grad, const Saved& saved, const SoftmaxOptions& options,
                            const Context& context) {
  return call(Backward<kLog>{{{saved.y, options}}, grad, saved.x}, context)[0];
}
void log_softmax_backward(const View& grad, const Saved& saved, const View& out, const SoftmaxOptions& options,
                          const Context& context) {
  call(Backward<kLog>{{{saved.y, options}}, grad, saved.x}, context, out);
}

Tensor softmin(const View& x, const SoftmaxOptions& options, const Context& context) {
  return call(Forward<kSoftmin>{{{x, options}}}, context)[0];
}
void softmin(const View& x, const View& out, const SoftmaxOptions& options, const Context& context) {
  call(Forward<kSoftmin>{{{x, options}}}, context, out);
}
Tensor softmin_backward(const View& grad, const Saved& saved, const SoftmaxOptions& options, const Context& context) {
  return call(Backward<kSoftmin>{{{saved.y, options}}, grad, saved.x}, context)[0];
}
void softmin_backward(const View& grad, const Saved& saved, const View& out, const SoftmaxOptions& options,
                      const Context& context) {
  call(Backward<kSoftmin>{{{saved.y, options}}, grad, saved.x}, context, out);
}

}  // namespace sumexp
