#include "runtime/devices.hpp"

#include "core/fail.hpp"
#include "runtime/cpu/memory.hpp"
#include "runtime/cuda/memory.hpp"
#include "sumexp/gpu.hpp"

namespace sumexp {

#if !SUMEXP_HAS_CUDA
int cuda_device_count() { return 0; }
std::string cuda_device_name(int /*index*/) { fail(ErrorKind::runtime, "cuda_device_name: this build has no CUDA"); }
std::optional<std::string> cuda_unusable_reason(int /*index*/) { return "this build has no CUDA"; }
#endif

void check_available(Device device) {
  if (!device.is_cuda()) return;
  if (const auto reason = cuda_unusable_reason(device.index))
    fail(ErrorKind::runtime, "cannot use ", device, ": ", *reason);
}

Tensor allocate(const Dims& shape, const Dims& strides, DType dtype, Device device, const Context& context) {
  check_available(device);
  if constexpr (kHasCuda) {
    if (device.is_cuda()) return allocate_with(gpu::allocate_bytes, shape, strides, dtype, device, context);
  }
  return allocate_with(host::allocate_bytes, shape, strides, dtype, device, context);
}

}  // namespace sumexp
