#pragma once

#include "rows/plan/kernel_form.hpp"
#include "rows/plan/tile_plan.hpp"

namespace sumexp::gpu {

// The compiled kernel of a kind that best serves an operation in some form.
template <class Op, plan::KernelKind kKernel>
const void* row_kernel(const plan::KernelForm& form);

}  // namespace sumexp::gpu
