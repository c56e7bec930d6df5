#pragma once

#include "runtime/cuda/runtime.hpp"
#include "select/plan/topk_plan.hpp"

namespace sumexp::gpu {

// What the kernels of one plan are queued with, on the current device.
struct TopkCall {
  const RowProblem& problem;
  const Selection& selection;
  const plan::DeviceLimits& limits;
  CUstream_st* stream;
};

void select_in_short_rows(const TopkCall& call, const plan::ShortRows& plan);
void select_in_long_rows(const TopkCall& call, const plan::LongRows& plan, void* scratch);

}  // namespace sumexp::gpu
