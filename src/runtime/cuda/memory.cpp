// A cache in front of CUDA's stream-ordered pool. CUDA frees on a stream, but a tensor may be dropped after its stream
// is gone. So a dropped block waits in its stream's queue, and is reused or freed when that stream next comes by.
#include "runtime/cuda/memory.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <limits>
#include <map>
#include <mutex>
#include <vector>

#include "core/fail.hpp"
#include "core/layout.hpp"
#include "runtime/cuda/capture.hpp"
#include "runtime/cuda/runtime.hpp"

namespace sumexp::gpu {
namespace {

constexpr std::size_t kSmallBytes = 1 << 20;            // blocks up to this size stay cached when a request misses
constexpr std::size_t kMostStrandedBytes = 1ULL << 30;  // out of a stream's reach, before it waits for the device

// Names an order of work: a stream, or a stream within one capture. CUDA never gives an id out twice.
struct Order {
  unsigned long long capture = 0;
  unsigned long long stream = 0;
  cudaGraph_t graph = nullptr;

  explicit Order(CUstream_st* handle) {
    cudaStreamCaptureStatus status{};
    check(cudaStreamGetCaptureInfo(handle, &status, &capture, &graph), "inspecting the stream");
    if (status == cudaStreamCaptureStatusNone) {
      *this = {};
      check(cudaStreamGetId(handle, &stream), "inspecting the stream");
    } else {
      stream = reinterpret_cast<std::uintptr_t>(handle);
    }
  }
  Order() = default;
  auto operator<=>(const Order&) const = default;
};

using Blocks = std::multimap<std::size_t, void*>;  // by size

struct DevicePool {
  cudaMemPool_t source = nullptr;
  std::map<Order, Blocks> queues;  // a capture has an entry for as long as its graph lives
  std::map<Order, Blocks> held;    // dropped, but a graph may use them on several streams
  Blocks retired;                  // free once the device has been idle
};

struct LiveBlock {
  std::size_t bytes;
  Order order;
  bool is_shared = false;
};

struct Pools {
  std::mutex mutex;  // never held during a CUDA call, since CUDA's own thread takes it when a graph dies
  std::map<int, DevicePool> devices;
  std::map<const void*, LiveBlock> live;
  std::atomic<bool> has_live = false;
};

// Never destroyed, since static tensors may outlive it.
Pools& pools() {
  static auto* const all = new Pools;
  return *all;
}

template <class Body>
decltype(auto) locked(int device, Body&& body) {
  const std::scoped_lock lock(pools().mutex);
  return body(pools().devices[device]);
}

// Eight sizes for each power of two, so that requests of similar sizes share blocks, but in steps of at most 2 MB.
std::size_t size_class(std::size_t bytes) {
  return round_up(bytes + (bytes == 0 ? 1 : 0), std::clamp<std::size_t>(std::bit_floor(bytes) / 8, 512, 2 << 20));
}

void drop(int device, void* pointer) {
  locked(device, [&](DevicePool& pool) {
    const LiveBlock block = pools().live.extract(pointer).mapped();
    pools().has_live = !pools().live.empty();
    const bool is_captured = block.order.graph != nullptr;
    Blocks& blocks = is_captured && !pool.queues.contains(block.order) ? pool.retired
                     : !block.is_shared                                ? pool.queues[block.order]
                     : is_captured                                     ? pool.held[block.order]
                                                                       : pool.retired;
    blocks.emplace(block.bytes, pointer);
  });
}

// Retires the capture's blocks when its graph, and all that were instantiated from it, are gone.
void follow_graph(int device, const Order& order) {
  using Key = std::pair<int, Order>;
  const auto retire = [](void* data) {
    const std::unique_ptr<Key> key(static_cast<Key*>(data));
    locked(key->first, [&](DevicePool& pool) {
      for (auto* blocks : {&pool.queues, &pool.held}) {
        pool.retired.merge((*blocks)[key->second]);
        blocks->erase(key->second);
      }
    });
  };
  cudaUserObject_t object = nullptr;
  check(cudaUserObjectCreate(&object, new Key(device, order), retire, 1, cudaUserObjectNoDestructorSync),
        "following a graph");
  check(cudaGraphRetainUserObject(order.graph, object, 1, cudaGraphUserObjectMove), "following a graph");
}

void free_unused(int device) {
  const DeviceGuard guard(cuda(device), DeviceGuard::Reach::whole_device);
  Blocks blocks;
  cudaMemPool_t source = locked(device, [&](DevicePool& pool) {
    blocks.swap(pool.retired);
    for (auto& [order, queue] : pool.queues) {
      if (order.graph == nullptr) blocks.merge(queue);
    }
    std::erase_if(pool.queues, [](const auto& entry) { return entry.first.graph == nullptr; });
    return pool.source;
  });
  check(cudaDeviceSynchronize(), "waiting for the device");
  for (const auto& [bytes, pointer] : blocks) check(cudaFree(pointer), "freeing memory");
  if (source != nullptr) check(cudaMemPoolTrimTo(source, 0), "freeing memory");
}

cudaMemPool_t source_of(int device) {
  static std::mutex making;
  const std::scoped_lock lock(making);
  cudaMemPool_t source = locked(device, [](DevicePool& pool) { return pool.source; });
  if (source != nullptr) return source;
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, device};
  check(cudaMemPoolCreate(&source, &properties), "making a memory pool");
  std::uint64_t kept = std::numeric_limits<std::uint64_t>::max();
  check(cudaMemPoolSetAttribute(source, cudaMemPoolAttrReleaseThreshold, &kept), "making a memory pool");
  return locked(device, [&](DevicePool& pool) { return pool.source = source; });
}

// Hands the stream's large blocks back to CUDA, which can split and join them, and then asks it for memory.
cudaError_t allocate_on_stream(void** pointer, std::size_t bytes, int device, const Order& order, CUstream_st* stream) {
  Blocks large;
  std::size_t stranded = 0;
  locked(device, [&](DevicePool& pool) {
    Blocks& own = pool.queues[order];
    while (!own.empty() && own.rbegin()->first > kSmallBytes) large.insert(own.extract(std::prev(own.end())));
    const auto count = [&](const Blocks& blocks) {  // a floor on each keeps these lists short
      for (const auto& [size, block] : blocks) stranded += std::max(size, kSmallBytes / 4);
    };
    count(pool.retired);
    for (const auto& [other, queue] : pool.queues) {
      if (other != order && other.graph == nullptr) count(queue);
    }
  });
  for (const auto& [size, block] : large) check(cudaFreeAsync(block, stream), "freeing memory");
  if (stranded > kMostStrandedBytes) free_unused(device);
  if (cudaMallocFromPoolAsync(pointer, bytes, source_of(device), stream) == cudaSuccess) return cudaSuccess;
  cudaGetLastError();
  free_unused(device);
  return cudaMallocFromPoolAsync(pointer, bytes, source_of(device), stream);
}

}  // namespace

std::shared_ptr<void> allocate_bytes(std::size_t bytes, Device device, CUstream_st* stream) {
  const DeviceGuard guard(device);
  const Order order(stream);
  const std::size_t size = size_class(bytes);
  void* pointer = nullptr;
  const bool is_new_order = locked(device.index, [&](DevicePool& pool) {
    const auto [queue, is_new] = pool.queues.try_emplace(order);
    if (const auto cached = queue->second.extract(size)) pointer = cached.mapped();
    return is_new;
  });
  if (pointer == nullptr) {
    const RelaxedCapture relaxed;
    if (order.graph != nullptr && is_new_order) follow_graph(device.index, order);
    // Memory that a graph allocated itself would not last from one launch to the next.
    const cudaError_t status = order.graph != nullptr ? cudaMalloc(&pointer, size)
                                                      : allocate_on_stream(&pointer, size, device.index, order, stream);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      fail(ErrorKind::memory, "cannot allocate ", bytes, " bytes on ", device);
    }
    check(status, "allocating memory");
  }
  locked(device.index, [&](DevicePool& /*pool*/) {
    pools().live.emplace(pointer, LiveBlock{size, order});
    pools().has_live = true;
  });
  return {pointer, [index = device.index](void* block) { drop(index, block); }};
}

void note_use(std::span<const void* const> pointers, CUstream_st* stream) {
  Pools& all = pools();
  if (!all.has_live) return;
  const Order order(stream);
  const std::scoped_lock lock(all.mutex);
  for (const void* pointer : pointers) {
    const auto after = all.live.upper_bound(pointer);
    if (after == all.live.begin()) continue;
    auto& [start, block] = *std::prev(after);
    if (pointer < static_cast<const std::byte*>(start) + block.bytes && block.order != order) block.is_shared = true;
  }
}

void release_unused_memory() {
  std::vector<int> devices;
  {
    const std::scoped_lock lock(pools().mutex);
    for (const auto& [index, pool] : pools().devices) devices.push_back(index);
  }
  for (const int index : devices) free_unused(index);
}

}  // namespace sumexp::gpu
