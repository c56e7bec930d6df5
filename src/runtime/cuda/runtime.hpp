#pragma once

#include <cuda_runtime_api.h>

#include "runtime/cuda/device_guard.hpp"
#include "runtime/plan/device_limits.hpp"
#include "sumexp/context.hpp"

namespace sumexp::gpu {

// Throws for a failed CUDA call, and clears the error so that later calls work.
void check(cudaError_t status, const char* doing);

// Of the share of the device that the context's stream runs on. The device must be current. PlanHints::portable turns
// the sm_90 features off.
plan::DeviceLimits limits_of(Device device, const Context& context);

struct LaunchShape {
  unsigned blocks = 1;
  int threads = 1;
  int shared_bytes = 0;
  int cluster = 1;
};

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
