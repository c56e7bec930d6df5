// What the planner is told of the GPU, or of the share of it that a stream has.
#include <algorithm>
#include <bit>
#include <map>

#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/kernel_limits.hpp"
#include "runtime/cuda/runtime.hpp"

namespace sumexp::gpu {
namespace {

constexpr const char* kDoing = "reading the device's limits";

// Its attributes tell which architecture's code the driver picked for a device.
__global__ void architecture_probe() {}

// Chips and their partitions differ. This asks for blocks so large that each needs a multiprocessor of its own.
int largest_cluster(int shared_bytes, CUstream_st* stream) {
  const StreamContextGuard guard(stream);
  raise_limits(reinterpret_cast<const void*>(architecture_probe), shared_bytes);
  cudaLaunchConfig_t config{};
  config.gridDim = plan::kMaxCluster;
  config.blockDim = plan::kMaxThreads;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream;
  int blocks = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&blocks, architecture_probe, &config), kDoing);
  return static_cast<int>(std::bit_floor<unsigned>(std::clamp(blocks, 1, plan::kMaxCluster)));
}

int multiprocessors_in(CUgreenCtx green) {
  CUdevResource share{};
  check(SUMEXP_DRIVER(cuGreenCtxGetDevResource)(green, &share, CU_DEV_RESOURCE_TYPE_SM), kDoing);
  return static_cast<int>(share.sm.smCount);
}

plan::DeviceLimits query_limits(int device, CUstream_st* stream) {
  const auto get = [&](cudaDeviceAttr attribute) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, attribute, device), kDoing);
    return value;
  };
  cudaFuncAttributes probe{};
  check(cudaFuncGetAttributes(&probe, architecture_probe), "loading the kernels");
  CUgreenCtx green = green_context_of(stream);
  plan::DeviceLimits limits{
      .multiprocessors = green != nullptr ? multiprocessors_in(green) : get(cudaDevAttrMultiProcessorCount),
      .threads_per_multiprocessor = get(cudaDevAttrMaxThreadsPerMultiProcessor),
      .shared_bytes_per_multiprocessor = get(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .shared_bytes_per_block = get(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .l2_bytes = get(cudaDevAttrL2CacheSize),
      .has_sm90_features = probe.ptxVersion >= 90,
      // The bus moves its bits twice in each of its cycles.
      .bytes_a_cycle = static_cast<float>(2.0 * get(cudaDevAttrMemoryClockRate) * get(cudaDevAttrGlobalMemoryBusWidth) /
                                          8 / get(cudaDevAttrClockRate))};
  if (limits.has_sm90_features) limits.largest_cluster = largest_cluster(limits.shared_bytes_per_block, stream);
  return limits;
}

}  // namespace

plan::DeviceLimits limits_of(Device device, const Context& context) {
  thread_local std::map<ContextId, plan::DeviceLimits> known;
  const ContextId id = context_of(context.stream);
  auto found = known.find(id);
  if (found == known.end()) found = known.emplace(id, query_limits(device.index, context.stream)).first;
  plan::DeviceLimits limits = found->second;
  if (context.hints.portable) limits.has_sm90_features = false;
  return limits;
}

}  // namespace sumexp::gpu
