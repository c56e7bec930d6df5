#pragma once

#include <cuda_runtime.h>

namespace sumexp::gpu {

// Lets the next kernel's launch overlap this one, then waits until earlier kernels' writes are visible.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
#endif
}

}  // namespace sumexp::gpu
