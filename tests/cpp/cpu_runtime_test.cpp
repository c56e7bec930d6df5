// The CPU back end's threads and its cache of results.
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <map>
#include <thread>

#include "runtime/cpu/memory.hpp"
#include "runtime/cpu/quota.hpp"
#include "runtime/cpu/threads.hpp"
#include "support/backends.hpp"
#include "tensor/cpu/products.hpp"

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

TEST(CpuRuntime, NoMoreThreadsCallBlasThanItWasBuiltFor) {
  const Tensor x = zeros({40, 40});
  std::vector<std::optional<host::BlasTurn>> turns(host::most_blas_callers());
  for (std::optional<host::BlasTurn>& turn : turns) turn.emplace();
  std::atomic<bool> has_multiplied = false;
  std::thread one_more([&] { has_multiplied = matmul(x, x).size() > 0; });
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  EXPECT_FALSE(has_multiplied);
  turns.back().reset();
  one_more.join();
  EXPECT_TRUE(has_multiplied);
}

// For a process in `groups`, on a system with these files under /sys/fs/cgroup.
std::optional<int> quota_with(const std::string& groups, const std::map<std::string, std::string>& files) {
  std::string folder = testing::TempDir() + "quota-XXXXXX";
  const std::filesystem::path root = mkdtemp(folder.data());
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << '\n';
  };
  write("proc/self/cgroup", groups);
  for (const auto& [name, text] : files) write("sys/fs/cgroup/" + name, text);
  const std::optional<int> quota = host::cpu_quota(root);
  std::filesystem::remove_all(root);
  return quota;
}

TEST(CpuRuntime, ReadsTheQuotaOfAContainer) {
  EXPECT_EQ(quota_with("0::/", {}), std::nullopt);
  EXPECT_EQ(quota_with("0::/", {{"cpu.max", "max 100000"}}), std::nullopt);
  EXPECT_EQ(quota_with("0::/", {{"cpu.max", "250000 100000"}}), 3);
  EXPECT_EQ(quota_with("0::/", {{"cpu.max", "1000 100000"}}), 1);
  EXPECT_EQ(quota_with("0::/jobs/a", {{"jobs/cpu.max", "200000 100000"}, {"jobs/a/cpu.max", "800000 100000"}}), 2);
  const std::string old_groups = "5:cpuset:/\n4:cpu,cpuacct:/docker/a\n0::/";
  EXPECT_EQ(quota_with(old_groups, {{"cpu/cpu.cfs_quota_us", "400000"}, {"cpu/cpu.cfs_period_us", "100000"}}), 4);
  EXPECT_EQ(quota_with(old_groups, {{"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "100000"}}),
            std::nullopt);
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
  const Array columns(cpu(), DType::float32, {10'000, 300}, values);
  const auto results = [&] {
    const TopK top = topk_softmax(x, {.k = 50});
    return std::vector{softmax(x), softmax(columns, {.axis = 0}), top.values, top.indices};
  };
  const int threads = get_num_threads();
  set_num_threads(1);
  const std::vector<Tensor> expected = results();
  for (const int count : {2, 5, 64}) {
    set_num_threads(count);
    const std::vector<Tensor> got = results();
    for (std::size_t i = 0; i < got.size(); ++i) EXPECT_TRUE(holds(got[i], values_of(expected[i]), 0)) << i;
  }
  set_num_threads(threads);
}

}  // namespace
}  // namespace sumexp::test
