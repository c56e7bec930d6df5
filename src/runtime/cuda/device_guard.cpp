#include "runtime/cuda/device_guard.hpp"

#include <map>
#include <mutex>

#include "runtime/cuda/driver.hpp"

namespace sumexp::gpu {
namespace {

// Retained once and for good, as the runtime does.
CUcontext primary_context(int device) {
  static std::mutex mutex;
  static auto* const contexts = new std::map<int, CUcontext>;
  const std::scoped_lock lock(mutex);
  CUcontext& context = (*contexts)[device];
  if (context == nullptr) check(SUMEXP_DRIVER(cuDevicePrimaryCtxRetain)(&context, device), "selecting the device");
  return context;
}

}  // namespace

DeviceGuard::DeviceGuard(Device device, Reach reach) {
  CUdevice current = 0;
  const bool is_current = SUMEXP_DRIVER(cuCtxGetDevice)(&current) == CUDA_SUCCESS && current == device.index;
  if (is_current && (reach == Reach::any_share || green_context_of(nullptr) == nullptr)) return;
  push_context(primary_context(device.index));
  switched_ = true;
}

DeviceGuard::~DeviceGuard() {
  if (switched_) pop_context();
}

}  // namespace sumexp::gpu
