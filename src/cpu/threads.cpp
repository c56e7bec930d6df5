#include "cpu/threads.hpp"

#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <limits>

#include "core/fail.hpp"
#include "sumexp/cpu.hpp"

namespace sumexp {
namespace {

constexpr std::int64_t kBytesPerThread = 128 << 10;  // less is done before another thread can start on it
constexpr int kNoLimit = std::numeric_limits<int>::max();

int container_quota() {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<int>(std::ceil(quota / period)) : kNoLimit;
}

int openmp_limit() {
  const char* text = std::getenv("OMP_NUM_THREADS");
  const long count = text == nullptr ? 0 : std::strtol(text, nullptr, 10);
  return count > 0 && count < kNoLimit ? static_cast<int>(count) : kNoLimit;
}

struct Pool {
  tbb::task_arena arena;  // starts its workers at the first parallel call
  std::atomic<int> threads = std::min({tbb::info::default_concurrency(), container_quota(), openmp_limit()});
  std::atomic<bool> started = false;
  // A forked child has none of its parent's workers, but may have their locks.
  bool orphaned = false;
};

Pool& pool() {
  // Never destroyed: a call may still run on another thread at exit.
  static Pool* const instance = [] {
    auto* created = new Pool;
    pthread_atfork(nullptr, nullptr, [] { pool().orphaned = pool().started; });
    return created;
  }();
  return *instance;
}

}  // namespace

int get_num_threads() { return pool().orphaned ? 1 : pool().threads.load(std::memory_order_relaxed); }

void set_num_threads(int count) {
  if (count < 1) fail(ErrorKind::value, "set_num_threads: the count must be positive, not ", count);
  pool().threads = count;
}

int host::threads_for(std::int64_t bytes) {
  if (bytes < 2 * kBytesPerThread) return 1;
  return static_cast<int>(std::min<std::int64_t>(bytes / kBytesPerThread, get_num_threads()));
}

void host::parallel_for(std::int64_t count, std::int64_t item_bytes, RangeBody body) {
  const auto threads = static_cast<int>(std::min<std::int64_t>(count, threads_for(count * item_bytes)));
  if (threads <= 1) {
    if (count > 0) body(0, count);
    return;
  }
  // Threads claim ranges that shrink toward the end, so that one which starts late or is preempted holds up little.
  const std::int64_t least = std::max<std::int64_t>(kBytesPerThread / 2 / std::max<std::int64_t>(item_bytes, 1), 1);
  std::atomic<std::int64_t> next = 0;
  const auto work = [&](int /*thread*/) {
    std::int64_t begin = next.load();
    while (begin < count) {
      const std::int64_t end = std::min(begin + std::max((count - begin) / threads / 2, least), count);
      if (!next.compare_exchange_weak(begin, end)) continue;
      body(begin, end);
      begin = next.load();
    }
  };
  pool().started = true;
  pool().arena.execute([&] { tbb::parallel_for(0, threads, work, tbb::simple_partitioner()); });
}

}  // namespace sumexp
