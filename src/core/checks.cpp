#include "core/checks.hpp"

#include "core/fail.hpp"
#include "core/overlap.hpp"

namespace sumexp {

void check_device(const View& view, Device device, std::string_view name) {
  if (view.device() != device) fail(ErrorKind::value, name, " is on ", view.device(), ", but the input is on ", device);
}

void check_floating(const View& view, std::string_view name) {
  if (!is_floating(view.dtype())) fail(ErrorKind::type, name, " must be floating point, not ", view.dtype());
}

void check_same_shape(const View& view, const Dims& shape, std::string_view name) {
  if (view.shape() != shape) fail(ErrorKind::value, name, " has shape ", view.shape(), ", expected ", shape);
}

void check_out(const View& out, const Dims& shape, DType dtype, Device device) {
  check_device(out, device, "out");
  check_same_shape(out, shape, "out");
  if (out.dtype() != dtype) fail(ErrorKind::type, "out has dtype ", out.dtype(), ", expected ", dtype);
  if (!out.writable()) fail(ErrorKind::value, "out is read-only");
  if (overlaps_itself(out)) {
    fail(ErrorKind::value, "out of shape ", shape, " and strides ", out.strides(), " overlaps itself");
  }
}

void check_apart(const View& out, const View& input, std::string_view name, bool in_place) {
  if (in_place && same_elements(out, input)) return;
  if (overlap(out, input)) fail(ErrorKind::value, in_place ? "out partly overlaps " : "out overlaps ", name);
}

}  // namespace sumexp
