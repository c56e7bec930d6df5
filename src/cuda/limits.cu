// What the planner is told of the GPU, or of the share of it that a stream has.
#include <algorithm>
#include <bit>
#include <map>

#include "cuda/driver.hpp"
#include "cuda/kernel_attributes.hpp"
#include "cuda/runtime.hpp"
#include "plan/tile_plan.hpp"

namespace sumexp::gpu {
namespace {

constexpr const char* kDoing = "reading the device's limits";

// Its attributes tell which architecture's code the driver picked for a device.
__global__ void architecture_probe() {}

// Chips and their partitions differ. This asks for blocks so large that each needs a multiprocessor of its own.
int largest_cluster(const KernelAttributes& probe, const plan::DeviceLimits& limits, CUstream_st* stream) {
  probe.raise_limits(limits.shared_bytes_per_block);
  CUlaunchConfig config{};
  config.gridDimX = plan::kMaxCluster;
  config.blockDimX = plan::kMaxThreads;
  config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = limits.shared_bytes_per_block;
  config.hStream = stream;
  int blocks = 0;
  check(SUMEXP_DRIVER(cuOccupancyMaxPotentialClusterSize)(&blocks, probe.function(), &config), kDoing);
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
  const KernelAttributes probe(reinterpret_cast<const void*>(architecture_probe), device);
  CUgreenCtx green = green_context_of(stream);
  plan::DeviceLimits limits{
      .multiprocessors = green != nullptr ? multiprocessors_in(green) : get(cudaDevAttrMultiProcessorCount),
      .threads_per_multiprocessor = get(cudaDevAttrMaxThreadsPerMultiProcessor),
      .shared_bytes_per_multiprocessor = get(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .shared_bytes_per_block = get(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .l2_bytes = get(cudaDevAttrL2CacheSize),
      .has_sm90_features = probe.has_sm90_features(),
      // The bus moves its bits twice in each of its cycles.
      .bytes_a_cycle = static_cast<float>(2.0 * get(cudaDevAttrMemoryClockRate) * get(cudaDevAttrGlobalMemoryBusWidth) /
                                          8 / get(cudaDevAttrClockRate))};
  if (limits.has_sm90_features) limits.largest_cluster = largest_cluster(probe, limits, stream);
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
