#include "runtime/cuda/runtime.hpp"

#include <array>
#include <set>
#include <utility>

#include "core/fail.hpp"
#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/kernel_limits.hpp"

namespace sumexp::gpu {
namespace {

// Large shared memory and clusters of 16 are opt-in, once for each kernel and context.
void opt_in(const void* kernel, const LaunchShape& shape, const plan::DeviceLimits& limits) {
  constexpr int kSafeSharedBytes = 40 << 10;
  constexpr int kPortableCluster = 8;
  if (shape.shared_bytes <= kSafeSharedBytes && shape.cluster <= kPortableCluster) return;
  thread_local std::set<std::pair<const void*, ContextId>> raised;
  const std::pair key(kernel, context_of(nullptr));
  if (raised.contains(key)) return;
  raise_limits(kernel, limits.shared_bytes_per_block);
  raised.insert(key);
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail(status == cudaErrorMemoryAllocation ? ErrorKind::memory : ErrorKind::runtime, "CUDA failed while ", doing, ": ",
       cudaGetErrorString(status));
}

void launch(const void* kernel, const void* argument, const LaunchShape& shape, const plan::DeviceLimits& limits,
            CUstream_st* stream) {
  opt_in(kernel, shape, limits);
  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{};
  config.gridDim = shape.blocks;
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  config.attrs = attributes.data();
  if (limits.has_sm90_features) {
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  void* arguments = const_cast<void*>(argument);
  check(cudaLaunchKernelExC(&config, kernel, &arguments), "launching a kernel");
}

}  // namespace sumexp::gpu
