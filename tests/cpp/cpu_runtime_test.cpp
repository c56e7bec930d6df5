// The CPU back end's threads and its cache of results.
#include <atomic>
#include <cmath>

#include "cpu/memory.hpp"
#include "cpu/threads.hpp"
#include "support/backends.hpp"

namespace sumexp::test {
namespace {

TEST(CpuRuntime, ParallelForCoversEachItemOnce) {
  for (const std::int64_t count : {0, 1, 2, 1000}) {
    std::vector<std::atomic<int>> visits(count);
    host::parallel_for(count, 1 << 20, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t item = begin; item < end; ++item) ++visits[item];
    });
    EXPECT_EQ(std::count(visits.begin(), visits.end(), 1), count);
  }
}

TEST(CpuRuntime, SmallWorkStaysInOnePiece) {
  std::atomic<int> ranges = 0;
  host::parallel_for(1000, 8, [&](std::int64_t /*begin*/, std::int64_t /*end*/) { ++ranges; });
  EXPECT_EQ(ranges, 1);
}

TEST(CpuRuntime, TheCacheIsBounded) {
  for (const std::size_t bytes : {1 << 20, 100 << 20}) {
    std::vector<std::shared_ptr<void>> blocks(40);
    for (std::shared_ptr<void>& block : blocks) block = host::allocate_bytes(bytes, cpu(), nullptr);
    release_cpu_cache();
    blocks.clear();
    EXPECT_EQ(release_cpu_cache(), std::min(host::kMostCachedBlocks, host::kMostCachedBytes / bytes) * bytes);
  }
}

// A few long rows are shared among threads in a way that depends on their number.
TEST(CpuRuntime, BitsDoNotDependOnTheThreadCount) {
  Values values(3'000'000);
  std::generate(values.begin(), values.end(), [angle = 0.0]() mutable { return 9 * std::sin(angle += 1); });
  const Array x(cpu(), DType::float32, {3, 1'000'000}, values);
  const int threads = get_num_threads();
  set_num_threads(1);
  const Values expected = values_of(softmax(x));
  for (const int count : {2, 5, 64}) {
    set_num_threads(count);
    EXPECT_TRUE(holds(softmax(x), expected, 0));
  }
  set_num_threads(threads);
}

}  // namespace
}  // namespace sumexp::test
