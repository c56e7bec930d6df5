// Copies, binary operations and matmul, for every kind of array.
#include "binding/call.hpp"
#include "binding/module.hpp"
#include "sumexp/elementwise.hpp"
#include "sumexp/matmul.hpp"
#include "sumexp/storage.hpp"

namespace sumexp::python {
namespace {

// Such as a Fraction or a Decimal.
bool is_other_number(nb::handle object) {
  return PyType_GetSlot(Py_TYPE(object.ptr()), Py_nb_float) != nullptr && PySequence_Check(object.ptr()) == 0 &&
         ArrayKind::of(object) == nullptr && !nb::isinstance(object, imported<"numpy", "generic">());
}

// Python's own numbers yield to the other operand's dtype. NumPy's scalars keep theirs, as 0-d arrays.
Operand take_operand(Call& call, const char* role) {
  PyObject* const object = call.peek().ptr();
  if (PyBool_Check(object)) return call.flag(role);
  if (PyFloat_CheckExact(object)) return call.number(role);
  if (!PyLong_Check(object)) return is_other_number(object) ? Operand(call.number(role)) : call.array_or_scalar(role);
  if (std::int64_t number = 0; nb::try_cast(call.peek(), number)) return call.integer(role);
  if (std::uint64_t number = 0; nb::try_cast(call.peek(), number)) return nb::cast<std::uint64_t>(call.next());
  return call.number(role);
}

// Takes `out`, and calls `function` with or without it.
template <class Function, class Input>
nb::object run_on_pair(Call& call, const Function& function, const Input& a, const Input& b) {
  if (const std::optional<View> out = call.optional(&Call::out, "out")) {
    call.run([&](const Context& context) { function(a, b, *out, context); });
    return call.written();
  }
  return call.wrap(call.run([&](const Context& context) { return function(a, b, context); }));
}

template <const Binary& kFunction>
nb::object run_binary(Call& call) {
  const Operand a = take_operand(call, "a");
  return run_on_pair(call, kFunction, a, take_operand(call, "b"));
}

template <const Binary& kFunction>
Kernel binary_kernel() noexcept {
  return {kFunction.name(), run_binary<kFunction>};
}

[[maybe_unused]] const std::array kBinary{binary_kernel<add>(),           binary_kernel<subtract>(),
                                          binary_kernel<multiply>(),      binary_kernel<divide>(),
                                          binary_kernel<power>(),         binary_kernel<maximum>(),
                                          binary_kernel<minimum>(),       binary_kernel<less>(),
                                          binary_kernel<less_equal>(),    binary_kernel<greater>(),
                                          binary_kernel<greater_equal>(), binary_kernel<equal>(),
                                          binary_kernel<not_equal>(),     binary_kernel<multiply_or_zero>(),
                                          binary_kernel<divide_or_zero>()};

const Kernel kMatmul("matmul", [](Call& call) {
  const View a = call.array("a");
  return run_on_pair(call, [](const auto&... operands) { return matmul(operands...); }, a, call.array("b"));
});

const Kernel kMatmulBackward("matmul_backward", [](Call& call) {
  const View grad = call.array("grad");
  const View a = call.array("a");
  const View b = call.array("b");
  const bool in_b = call.flag("in_b");
  const MatmulGradients gradients =
      call.run([&](const Context& context) { return matmul_backward(grad, a, b, {!in_b, in_b}, context); });
  return call.wrap((in_b ? gradients.b : gradients.a).value());
});

const Kernel kContiguous("contiguous", [](Call& call) {
  const View x = call.array("x");
  return call.wrap(call.run([&](const Context& context) { return contiguous(x, context); }));
});

const Kernel kAsType("astype", [](Call& call) {
  const View x = call.array("x");
  const DType dtype = call.dtype("dtype");
  return call.wrap(call.run([&](const Context& context) { return astype(x, dtype, context); }));
});

const Kernel kSumTo("sum_to", [](Call& call) {
  const View x = call.array("x");
  const Dims shape = call.dims("shape");
  return call.wrap(call.run([&](const Context& context) { return sum_to(x, shape, context); }));
});

const Kernel kBroadcastTo("broadcast_to", [](Call& call) {
  const Tensor x = call.share(call.next(), "x");
  const Dims shape = call.dims("shape");
  const View wide = x.broadcast_to(shape, call.axis("ignore_last_dims"));
  const bool writable = wide.writable() && !wide.broadcasted();
  return call.wrap({{wide.data(), wide.dtype(), wide.shape(), wide.strides(), wide.device(), writable}, x.owner()});
});

}  // namespace
}  // namespace sumexp::python
