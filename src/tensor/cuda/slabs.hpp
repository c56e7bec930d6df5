#pragma once

#include "runtime/cuda/runtime.hpp"
#include "tensor/plan/slab_plan.hpp"

namespace sumexp::gpu {

// Queues the copy on the current device.
void copy_in_slabs(const plan::SlabPlan& plan, const plan::DeviceLimits& limits, CUstream_st* stream);

}  // namespace sumexp::gpu
