#include "binding/call.hpp"
#include "binding/module.hpp"

namespace sumexp::python {
namespace {

std::optional<View> read_mask(Call& call) {
  std::optional<View> mask = call.optional(&Call::array, "mask");
  if (mask && is_floating(mask->dtype())) {
    call.fail(ErrorKind::type, "a mask of dtype ", mask->dtype(),
              " is ambiguous: pass mask != 0 to keep its non-zero places, or bias= if it is additive");
  }
  return mask;
}

SoftmaxOptions read_options(Call& call) {
  return {.axis = call.axes("axis"),
          .temperature = call.numbers("temperature"),
          .softcap = call.optional(&Call::number, "softcap"),
          .bias = call.optional(&Call::array, "bias"),
          .mask = read_mask(call),
          .lengths = call.optional(&Call::numbers, "lengths"),
          .causal = call.flag("causal"),
          .dtype = call.optional(&Call::dtype, "dtype")};
}

// Reads the last argument, `out`, and runs the overload that it asks for.
template <class... Inputs>
struct Overloads {
  Tensor (*fresh)(const Inputs&..., const SoftmaxOptions&, const Context&);
  void (*into)(const Inputs&..., const View&, const SoftmaxOptions&, const Context&);

  nb::object run(Call& call, const SoftmaxOptions& options, const Inputs&... inputs) const {
    const std::optional<View> out = call.optional(&Call::out, "out");
    if (!out) return call.wrap(call.run([&](const Context& context) { return fresh(inputs..., options, context); }));
    call.run([&](const Context& context) { into(inputs..., *out, options, context); });
    return call.written();
  }
};

nb::object forward(Call& call, const Overloads<View>& function) {
  const View x = call.array("x");
  return function.run(call, read_options(call), x);
}

nb::object backward(Call& call, const Overloads<View, Saved>& function) {
  const View grad = call.array("grad");
  const Saved saved{call.array("y"), call.optional(&Call::array, "x")};
  return function.run(call, read_options(call), grad, saved);
}

const Kernel kSoftmax("softmax", [](Call& call) { return forward(call, {softmax, softmax}); });
const Kernel kLogSoftmax("log_softmax", [](Call& call) { return forward(call, {log_softmax, log_softmax}); });
const Kernel kSoftmin("softmin", [](Call& call) { return forward(call, {softmin, softmin}); });

const Kernel kSoftmaxBackward("softmax_backward",
                              [](Call& call) { return backward(call, {softmax_backward, softmax_backward}); });
const Kernel kLogSoftmaxBackward("log_softmax_backward", [](Call& call) {
  return backward(call, {log_softmax_backward, log_softmax_backward});
});
const Kernel kSoftminBackward("softmin_backward",
                              [](Call& call) { return backward(call, {softmin_backward, softmin_backward}); });

const Kernel kLogsumexp("logsumexp", [](Call& call) {
  const View x = call.array("x");
  SoftmaxOptions options = read_options(call);
  options.keepdims = call.flag("keepdims");
  return call.wrap(call.run([&](const Context& context) { return logsumexp(x, options, context); }));
});

const Kernel kLogsumexpBackward("logsumexp_backward", [](Call& call) {
  const View grad = call.array("grad");
  const View x = call.array("x");
  SoftmaxOptions options = read_options(call);
  options.keepdims = call.flag("keepdims");
  return call.wrap(call.run([&](const Context& context) { return logsumexp_backward(grad, x, options, context); }));
});

const Kernel kTopK("topk_softmax", [](Call& call) -> nb::object {
  const View x = call.array("x");
  const SoftmaxOptions options = read_options(call);
  const Selection selection{call.integer("k"), call.flag("renormalize"), call.flag("log")};
  const TopK top = call.run([&](const Context& context) { return topk_softmax(x, selection, options, context); });
  return nb::make_tuple(call.wrap(top.values), call.wrap(top.indices));
});

}  // namespace
}  // namespace sumexp::python
