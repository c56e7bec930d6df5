#include "tensor/map_call.hpp"

#include "core/layout.hpp"
#include "runtime/devices.hpp"
#include "tensor/cpu/map.hpp"
#include "tensor/cuda/map.hpp"

namespace sumexp {

MapOperand map_operand(const View& view, const Dims& shape, const char* name) {
  return {buffer_of(view), broadcast_strides(view, shape, name)};
}

void dispatch_map(const MapProblem& problem, Device device, const Context& context) {
  check_available(device);
  if (problem.shape.product() == 0) return;
  if constexpr (kHasCuda) {
    if (device.is_cuda()) return gpu::run_map(canonical_map(problem), device, context);
  }
  host::run_map(canonical_map(problem), context);
}

void copy_elements(const View& source, const View& out, const Context& context) {
  const Dims& shape = out.shape();
  dispatch_map({{}, {}, shape, {map_operand(out, shape, "out"), map_operand(source, shape, "the source")}},
               out.device(), context);
}

void fill(const View& out, void* value, const Context& context) {
  const MapOperand number{{value, out.dtype()}, Dims::filled(out.rank(), 0), true};
  dispatch_map({{}, {}, out.shape(), {map_operand(out, out.shape(), "out"), number}}, out.device(), context);
}

void fill_with_zeros(const View& out, const Context& context) {
  std::int64_t zero = 0;
  fill(out, &zero, context);
}

void scale_elements(const View& x, const View& factor, const View& out, const Context& context) {
  const Dims& shape = out.shape();
  const DType wide = accumulator_for(x.dtype(), out.dtype());
  const Tensor scalar = factor.dtype() == wide ? Tensor(factor, nullptr)
                                               : dense_copy(factor, View::c_strides(factor.shape()), wide, context);
  dispatch_map({BinaryOp::multiply_or_zero,
                wide == DType::float64 ? Arithmetic::float64 : Arithmetic::float32,
                shape,
                {map_operand(out, shape, "out"), map_operand(x, shape, "x"), map_operand(scalar, shape, "factor")},
                x.data() == out.data() && factor.rank() == 0},
               out.device(), context);
}

Tensor dense_copy(const View& x, const Dims& strides, DType dtype, const Context& context) {
  Tensor result = allocate(x.shape(), strides, dtype, x.device(), context);
  copy_elements(x, result, context);
  return result;
}

}  // namespace sumexp
