#pragma once

#include "tensor/plan/slab_plan.hpp"

namespace sumexp::gpu {

void run_map(const MapProblem& problem, Device device, const Context& context);

// Two kernels that it chooses among. The device must be current.
void copy_in_slabs(const plan::SlabPlan& plan, const plan::DeviceLimits& limits, CUstream_st* stream);
// A dense array times one number on the device, as for a gradient that was written before its upstream gradient came.
bool is_dense_scale(const MapProblem& problem);
void scale_dense(const MapProblem& problem, const plan::DeviceLimits& limits, CUstream_st* stream);

}  // namespace sumexp::gpu
