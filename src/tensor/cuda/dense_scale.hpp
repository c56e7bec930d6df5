#pragma once

#include "runtime/plan/device_limits.hpp"
#include "tensor/map_problem.hpp"

// A dense array times one number on the device, as when a gradient that was written early meets its upstream gradient.
namespace sumexp::gpu {

bool is_dense_scale(const MapProblem& problem);

// In place, a factor of 1 ends the kernel at once.
void scale_dense(const MapProblem& problem, const plan::DeviceLimits& limits, CUstream_st* stream);

}  // namespace sumexp::gpu
