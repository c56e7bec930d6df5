#pragma once

#include <cuda_runtime_api.h>

#include <exception>

#include "plan/device_limits.hpp"
#include "sumexp/context.hpp"

namespace sumexp::gpu {

// Throws for a failed CUDA call, and clears the error so that later calls work.
void check(cudaError_t status, const char* doing);

// Makes a device current for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  int previous_ = 0;
  bool switched_ = false;
};

// The device must be current. PlanHints::portable turns the sm_90 features off.
plan::DeviceLimits limits_of(Device device, const Context& context);

struct LaunchShape {
  unsigned blocks = 1;
  int threads = 1;
  int shared_bytes = 0;
  int cluster = 1;
  bool is_cooperative = false;  // all blocks run at once
};

// A cooperative launch found less room than the device's limits promise, as in a context with a share of the GPU.
struct NoRoomForGrid : std::exception {};

// Queues a kernel that takes one argument. On sm_90 it may start before the stream's previous kernel has ended, so it
// must call await_previous_kernel() before it touches global memory.
void launch(const void* kernel, const void* argument, const LaunchShape& shape, const plan::DeviceLimits& limits,
            CUstream_st* stream);

template <class Argument>
void launch(void (*kernel)(Argument), const Argument& argument, const LaunchShape& shape,
            const plan::DeviceLimits& limits, CUstream_st* stream) {
  launch(reinterpret_cast<const void*>(kernel), &argument, shape, limits, stream);
}

}  // namespace sumexp::gpu
