#pragma once

#include <cuda_runtime_api.h>

namespace sumexp::gpu {

// Allows this thread the set-up calls, such as allocations, that a graph capture in progress would otherwise refuse.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(RelaxedCapture&&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace sumexp::gpu
