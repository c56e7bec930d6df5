#pragma once

#include "sumexp/device.hpp"

namespace sumexp::gpu {

// Makes a context of the device current for a scope: the thread's own if that is on the device, else the primary one.
// Afterwards the thread has the very context that it had, or none. cudaSetDevice would start one on the earlier device,
// and would not go back to a green context.
class DeviceGuard {
 public:
  // A green context has only a share of the GPU, and knows nothing of the work in the rest.
  enum class Reach : std::uint8_t { any_share, whole_device };

  explicit DeviceGuard(Device device, Reach reach = Reach::any_share);
  DeviceGuard(DeviceGuard&&) = delete;
  ~DeviceGuard();

 private:
  bool switched_ = false;
};

}  // namespace sumexp::gpu
