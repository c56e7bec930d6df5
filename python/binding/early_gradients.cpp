// What sumexp._torch needs to finish a gradient that a forward pass has written.
#include "binding/call.hpp"
#include "binding/module.hpp"
#include "core/checks.hpp"
#include "runtime/cuda/capture_id.hpp"
#include "runtime/devices.hpp"
#include "tensor/map_call.hpp"

namespace sumexp::python {
namespace {

// Multiplies a dense gradient by a 0-d factor, into `out` or a new array.
const Kernel kScaleGradient("scale_gradient", [](Call& call) {
  const View gradient = call.array("gradient");
  const View factor = call.array("grad");
  const std::optional<View> out = call.optional(&Call::out, "out");
  check_device(factor, gradient.device(), "grad");
  check_same_shape(factor, {}, "grad");
  const Tensor scaled = call.run([&](const Context& context) {
    const Tensor result =
        out ? Tensor(*out, nullptr)
            : allocate(gradient.shape(), gradient.strides(), gradient.dtype(), gradient.device(), context);
    scale_elements(gradient, factor, result, context);
    return result;
  });
  return out ? call.written() : call.wrap(scaled);
});

// That of the stream on which a call with this array would run.
const Kernel kCaptureId("capture_id", [](Call& call) -> nb::object {
  const Device device = call.array("x").device();
  if constexpr (kHasCuda) {
    if (device.is_cuda()) {
      return nb::int_(call.run([&](const Context& context) { return gpu::capture_id(device, context.stream); }));
    }
  }
  return nb::int_(0);
});

}  // namespace
}  // namespace sumexp::python
