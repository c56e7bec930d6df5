#include "runtime/cpu/memory.hpp"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "core/fail.hpp"
#include "core/layout.hpp"
#include "sumexp/cpu.hpp"

namespace sumexp::host {
namespace {

constexpr std::size_t kHugePage = 2 << 20;
constexpr std::size_t kLeastCached = 128 << 10;  // from here malloc maps fresh pages, which fault on first touch

struct Block {
  void* data;
  std::size_t bytes;
};

// Freed blocks, the oldest first.
class Cache {
 public:
  static Cache& instance() {
    // Never destroyed: results may outlive static objects.
    static Cache* const cache = [] {
      auto* created = new Cache;
      const auto unlock = [] { instance().mutex_.unlock(); };
      pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
      return created;
    }();
    return *cache;
  }

  // The latest block that is large enough and wastes at most a quarter, or one without data.
  Block take(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto fits = [&](const Block& block) { return block.bytes >= bytes && block.bytes - bytes <= bytes / 4; };
    const auto found = std::find_if(blocks_.rbegin(), blocks_.rend(), fits);
    if (found == blocks_.rend()) return {};
    const Block block = *found;
    blocks_.erase(std::next(found).base());
    bytes_ -= block.bytes;
    return block;
  }

  void keep(Block block) {
    if (block.bytes > kMostCachedBytes) return std::free(block.data);
    const std::scoped_lock lock(mutex_);
    while (blocks_.size() == kMostCachedBlocks || bytes_ + block.bytes > kMostCachedBytes) drop_oldest();
    blocks_.push_back(block);
    bytes_ += block.bytes;
  }

  std::size_t release() {
    const std::scoped_lock lock(mutex_);
    const std::size_t released = bytes_;
    while (!blocks_.empty()) drop_oldest();
    return released;
  }

 private:
  Cache() { blocks_.reserve(kMostCachedBlocks); }

  void drop_oldest() {
    std::free(blocks_.front().data);
    bytes_ -= blocks_.front().bytes;
    blocks_.erase(blocks_.begin());
  }

  std::mutex mutex_;
  std::vector<Block> blocks_;
  std::size_t bytes_ = 0;
};

// Made at load time: if another thread forked during its initialization, the child would hang on it.
[[maybe_unused]] const Cache& made_early = Cache::instance();

void* allocate_fresh(std::size_t bytes) {
  const std::size_t alignment = bytes >= kHugePage ? kHugePage : kCacheLine;
  void* data = nullptr;
  while (posix_memalign(&data, alignment, std::max<std::size_t>(bytes, 1)) != 0) {
    if (Cache::instance().release() == 0) fail(ErrorKind::memory, "cannot allocate ", bytes, " bytes on the cpu");
  }
  prefer_huge_pages(data, bytes);
  return data;
}

}  // namespace

void prefer_huge_pages(void* data, std::size_t bytes) {
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr)
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

std::shared_ptr<void> allocate_bytes(std::size_t bytes, Device /*device*/, CUstream_st* /*stream*/) {
  if (bytes < kLeastCached) {
    // A plain allocation is several times faster than an aligned one.
    std::size_t space = bytes + kCacheLine;
    void* const whole = operator new(space);
    void* data = whole;
    return {std::align(kCacheLine, bytes, data, space), [whole](void* /*data*/) { operator delete(whole); }};
  }
  Block block = Cache::instance().take(bytes);
  if (block.data == nullptr) block = {allocate_fresh(bytes), bytes};
  return {block.data, [block](void* /*data*/) { Cache::instance().keep(block); }};
}

std::byte* thread_scratch(std::size_t bytes) {
  thread_local struct {
    std::unique_ptr<void, decltype(&std::free)> data{nullptr, std::free};
    std::size_t bytes = 0;
  } scratch;
  if (bytes > scratch.bytes) {
    scratch.data.reset(std::memset(allocate_fresh(bytes), 0, bytes));
    scratch.bytes = bytes;
  }
  return static_cast<std::byte*>(scratch.data.get());
}

}  // namespace sumexp::host

std::size_t sumexp::release_cpu_cache() { return host::Cache::instance().release(); }
