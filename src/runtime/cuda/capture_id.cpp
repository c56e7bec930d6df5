#include "runtime/cuda/capture_id.hpp"

#include "runtime/cuda/runtime.hpp"

namespace sumexp::gpu {

std::uint64_t capture_id(Device device, CUstream_st* stream) {
  const DeviceGuard guard(device);
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, &id), "asking whether a stream is being captured");
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

}  // namespace sumexp::gpu
