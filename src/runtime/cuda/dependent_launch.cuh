#pragma once

#include <cuda_runtime.h>

// On sm_90 a kernel may start while the one before it in the stream still runs.
namespace sumexp::gpu {

// The next kernel may start once every block has called this.
__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Waits until earlier kernels' writes are visible. Since it admits the next kernel only then, that one knows as it
// starts that whatever came before this one has ended.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
  admit_next_kernel();
}

}  // namespace sumexp::gpu
