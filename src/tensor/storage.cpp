#include "sumexp/storage.hpp"

#include "core/checks.hpp"
#include "core/fail.hpp"
#include "core/layout.hpp"
#include "core/overlap.hpp"
#include "runtime/cuda/memory.hpp"
#include "runtime/cuda/transfer.hpp"
#include "runtime/devices.hpp"
#include "tensor/map_call.hpp"

namespace sumexp {
namespace {

bool has_strides(const View& view, const Dims& strides) {
  return same_elements(view, view.restrided(view.shape(), strides));
}

// One block of bytes crosses. Each side rearranges it if need be, and a GPU does the converting.
void copy_between_devices(const View& source, const View& out, const Context& context) {
  check_available(source.device());
  check_available(out.device());
  broadcast_strides(source, out.shape(), "the source");
  if (out.size() == 0) return;
  const bool from_gpu = source.device().is_cuda();
  const DType dtype = from_gpu ? out.dtype() : source.dtype();
  const Dims& shape = source.shape();
  const Dims strides = dense_strides(shape, from_gpu && shape == out.shape() ? out.strides() : source.strides());
  const Context sending(context.stream);
  const Context receiving(from_gpu ? nullptr : context.stream);

  const bool sends_itself = source.dtype() == dtype && has_strides(source, strides);
  const bool receives_itself = out.dtype() == dtype && out.shape() == shape && has_strides(out, strides);
  const Tensor sent = sends_itself ? Tensor(source, nullptr) : dense_copy(source, strides, dtype, sending);
  const Tensor received =
      receives_itself ? Tensor(out, nullptr) : allocate(shape, strides, dtype, out.device(), receiving);
  if constexpr (kHasCuda) gpu::transfer(sent, received, context.stream);
  if (receives_itself) return;
  copy_elements(received, out, receiving);
  synchronize(out.device(), receiving);
}

}  // namespace

Tensor empty(const Dims& shape, DType dtype, Device device, const Context& context) {
  return named("empty", [&] { return allocate(shape, View::c_strides(shape), dtype, device, context); });
}

Tensor zeros(const Dims& shape, DType dtype, Device device, const Context& context) {
  return named("zeros", [&] {
    Tensor result = allocate(shape, View::c_strides(shape), dtype, device, context);
    fill_with_zeros(result, context);
    return result;
  });
}

void copy(const View& source, const View& out, const Context& context) {
  named("copy", [&] {
    check_out(out, out.shape(), out.dtype(), out.device());
    if (source.device() != out.device()) return copy_between_devices(source, out, context);
    if (source.dtype() == out.dtype() && same_elements(source, out)) return;
    if (!overlap(source, out)) return copy_elements(source, out, context);
    const Dims strides = dense_strides(source.shape(), source.strides());
    copy_elements(dense_copy(source, strides, source.dtype(), context), out, context);
  });
}

Tensor to_device(const View& x, Device device, const Context& context) {
  return named("to_device", [&] {
    const Dims strides = dense_strides(x.shape(), x.strides());
    if (device == x.device()) return dense_copy(x, strides, x.dtype(), context);
    Context receiving = context;
    if (x.device().is_cuda()) receiving.stream = nullptr;  // the stream belongs to the source's GPU
    Tensor result = allocate(x.shape(), strides, x.dtype(), device, receiving);
    copy_between_devices(x, result, context);
    return result;
  });
}

Tensor reshape(const Tensor& x, const Dims& shape, const Context& context) {
  if (const std::optional<View> view = x.try_reshape(shape)) return {*view, nullptr};
  return reshape(contiguous(x, context), shape, context);
}

void synchronize(Device device, const Context& context) {
  named("synchronize", [&] {
    check_available(device);
    if constexpr (kHasCuda) {
      if (device.is_cuda()) gpu::synchronize(device, context.stream);
    }
  });
}

void release_gpu_cache() {
  if constexpr (kHasCuda) named("release_gpu_cache", gpu::release_unused_memory);
}

void share_with_stream(const View& x, CUstream_st* producer, const Context& context) {
  if constexpr (kHasCuda) {
    if (x.device().is_cuda()) named("share_with_stream", [&] { gpu::hand_over(x, producer, context.stream); });
  }
}

}  // namespace sumexp
