#pragma once

#include "plan/kernel_form.hpp"
#include "plan/tile_plan.hpp"

namespace sumexp::gpu {

// The compiled kernel of a kind that best serves an operation in some form.
template <class Op, plan::Kernel kKernel>
const void* row_kernel(const plan::KernelForm& form);

}  // namespace sumexp::gpu
