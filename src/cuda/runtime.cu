#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <set>
#include <utility>

#include "core/fail.hpp"
#include "cuda/runtime.hpp"
#include "plan/tile_plan.hpp"

namespace sumexp::gpu {
namespace {

// Its attributes tell which architecture's code the driver picked for a device.
__global__ void architecture_probe() {}

// Chips and their partitions differ. This asks for blocks so large that each needs a multiprocessor of its own.
int largest_cluster(int shared_bytes) {
  constexpr const char* kDoing = "finding the largest cluster";
  check(cudaFuncSetAttribute(architecture_probe, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), kDoing);
  check(cudaFuncSetAttribute(architecture_probe, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), kDoing);
  cudaLaunchConfig_t config{};
  config.gridDim = plan::kMaxCluster;
  config.blockDim = plan::kMaxThreads;
  config.dynamicSmemBytes = shared_bytes;
  int blocks = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&blocks, architecture_probe, &config), kDoing);
  return static_cast<int>(std::bit_floor<unsigned>(std::clamp(blocks, 1, plan::kMaxCluster)));
}

plan::DeviceLimits query_limits(int device) {
  const auto get = [&](cudaDeviceAttr attribute) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, attribute, device), "reading the device's limits");
    return value;
  };
  cudaFuncAttributes probe{};
  check(cudaFuncGetAttributes(&probe, architecture_probe), "loading the kernels");
  const int block_bytes = get(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  const bool has_sm90_features = probe.ptxVersion >= 90;
  return {get(cudaDevAttrMultiProcessorCount), get(cudaDevAttrMaxThreadsPerMultiProcessor),
          get(cudaDevAttrMaxSharedMemoryPerMultiprocessor), block_bytes, get(cudaDevAttrL2CacheSize), has_sm90_features,
          has_sm90_features ? largest_cluster(block_bytes) : 1,
          // The bus moves its bits twice in each of its cycles.
          static_cast<float>(2.0 * get(cudaDevAttrMemoryClockRate) * get(cudaDevAttrGlobalMemoryBusWidth) / 8 /
                             get(cudaDevAttrClockRate)),
          get(cudaDevAttrCooperativeLaunch) != 0};
}

// Large shared memory and clusters of 16 are opt-in, once for each kernel and device.
void raise_limits(const void* kernel, const LaunchShape& shape, const plan::DeviceLimits& limits) {
  constexpr int kSafeSharedBytes = 40 << 10;
  constexpr int kPortableCluster = 8;
  if (shape.shared_bytes <= kSafeSharedBytes && shape.cluster <= kPortableCluster) return;
  thread_local std::set<std::pair<const void*, int>> raised;
  int device = 0;
  check(cudaGetDevice(&device), "finding the current device");
  if (raised.contains({kernel, device})) return;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const int dynamic_bytes = limits.shared_bytes_per_block - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes),
        "raising a kernel's shared memory");
  if (attributes.ptxVersion >= 90) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "allowing large clusters");
  }
  raised.emplace(kernel, device);
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail(status == cudaErrorMemoryAllocation ? ErrorKind::memory : ErrorKind::runtime, "CUDA failed while ", doing, ": ",
       cudaGetErrorString(status));
}

DeviceGuard::DeviceGuard(Device device) {
  check(cudaGetDevice(&previous_), "finding the current device");
  if (previous_ == device.index) return;
  check(cudaSetDevice(device.index), "selecting the device");
  switched_ = true;
}

DeviceGuard::~DeviceGuard() {
  if (switched_) cudaSetDevice(previous_);
}

plan::DeviceLimits limits_of(Device device, const Context& context) {
  thread_local std::map<int, plan::DeviceLimits> known;
  auto found = known.find(device.index);
  if (found == known.end()) found = known.emplace(device.index, query_limits(device.index)).first;
  plan::DeviceLimits limits = found->second;
  if (context.hints.portable) limits.has_sm90_features = false;
  return limits;
}

void launch(const void* kernel, const void* argument, const LaunchShape& shape, const plan::DeviceLimits& limits,
            CUstream_st* stream) {
  raise_limits(kernel, shape, limits);
  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{};
  config.gridDim = shape.blocks;
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  config.attrs = attributes.data();
  if (shape.is_cooperative) {
    cudaLaunchAttribute& cooperative = attributes[config.numAttrs++];
    cooperative.id = cudaLaunchAttributeCooperative;
    cooperative.val.cooperative = 1;
  }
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
  const cudaError_t status = cudaLaunchKernelExC(&config, kernel, &arguments);
  if (status == cudaErrorCooperativeLaunchTooLarge) {
    cudaGetLastError();
    throw NoRoomForGrid();
  }
  check(status, "launching a kernel");
}

}  // namespace sumexp::gpu
