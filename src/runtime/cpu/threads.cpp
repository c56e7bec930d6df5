#include "runtime/cpu/threads.hpp"

#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <limits>
#include <utility>

#include "core/fail.hpp"
#include "runtime/cpu/memory.hpp"
#include "runtime/cpu/quota.hpp"
#include "sumexp/cpu.hpp"

namespace sumexp {
namespace {

constexpr std::int64_t kBytesPerThread = 128 << 10;  // less is done sooner than another thread wakes
constexpr int kMostShares = 32;
constexpr int kNoLimit = std::numeric_limits<int>::max();

int openmp_limit() {
  const char* text = std::getenv("OMP_NUM_THREADS");
  const long count = text == nullptr ? 0 : std::strtol(text, nullptr, 10);
  return count > 0 && count < kNoLimit ? static_cast<int>(count) : kNoLimit;
}

struct alignas(host::kCacheLine) Share {
  std::int64_t next;
  std::int64_t end;
};

struct Pool {
  tbb::task_arena arena;         // starts its workers at the first parallel call
  std::atomic<int> threads = 0;  // until it is set or first needed
  std::atomic<int> starting = 0;
  std::atomic<bool> started = false;
  // A forked child has none of its parent's workers, but may have oneTBB's locks.
  bool orphaned = false;
};

Pool& pool() {
  // Never destroyed: a call may still run on another thread at exit.
  static Pool* const instance = [] {
    auto* created = new Pool;
    pthread_atfork(nullptr, nullptr,
                   [] { pool().orphaned = pool().orphaned || pool().started || pool().starting > 0; });
    return created;
  }();
  return *instance;
}

// Made at load time: if another thread forked during its initialization, the child would hang on it.
[[maybe_unused]] const Pool& made_early = pool();

int default_threads() {
  ++pool().starting;
  const int cores = tbb::info::default_concurrency();
  --pool().starting;
  return std::min({cores, host::cpu_quota().value_or(kNoLimit), openmp_limit()});
}

thread_local const host::ForeignPool* borrowed = nullptr;

// Calls `work(thread, thread + 1)` for each, on as many threads.
void run_on_threads(int count, host::RangeBody work) {
  if (borrowed != nullptr && borrowed->can_run()) return borrowed->run(count, work);
  pool().started = true;
  pool().arena.execute(
      [&] { tbb::parallel_for(0, count, [&](int thread) { work(thread, thread + 1); }, tbb::simple_partitioner()); });
}

}  // namespace

host::BorrowedThreads::BorrowedThreads(const ForeignPool* pool) : previous_(std::exchange(borrowed, pool)) {}

host::BorrowedThreads::~BorrowedThreads() { borrowed = previous_; }

int get_num_threads() {
  if (pool().orphaned) return 1;
  if (int unset = 0; pool().threads == unset) pool().threads.compare_exchange_strong(unset, default_threads());
  return pool().threads;
}

void set_num_threads(int count) {
  if (count < 1) fail(ErrorKind::value, "set_num_threads: the count must be positive, not ", count);
  pool().threads = count;
}

int host::threads_for(std::int64_t bytes) {
  if (bytes < 2 * kBytesPerThread) return 1;
  const int most = std::min(get_num_threads(), borrowed != nullptr ? borrowed->threads() : kNoLimit);
  return static_cast<int>(std::min<std::int64_t>(bytes / kBytesPerThread, most));
}

void host::parallel_for(std::int64_t count, std::int64_t item_bytes, RangeBody body) {
  const auto threads = static_cast<int>(std::min<std::int64_t>(count, threads_for(count * item_bytes)));
  if (threads <= 1) {
    if (count > 0) body(0, count);
    return;
  }
  // Each thread starts on a share of its own, which its cache may hold from the last pass, and then helps the others.
  // Claims shrink toward a share's end, so that a thread which starts late or is preempted holds up little.
  const std::int64_t least = std::max<std::int64_t>(kBytesPerThread / 2 / std::max<std::int64_t>(item_bytes, 1), 1);
  const int share_count = std::min(threads, kMostShares);
  std::array<Share, kMostShares> shares;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const auto start_of = [&](int i) { return count / share_count * i + std::min<std::int64_t>(i, count % share_count); };
  for (int i = 0; i < share_count; ++i) shares[i] = {start_of(i), start_of(i + 1)};
  run_on_threads(threads, [&](std::int64_t thread, std::int64_t /*next_thread*/) {
    for (int i = 0; i < share_count; ++i) {
      Share& share = shares[(thread + i) % share_count];
      const std::atomic_ref next(share.next);
      for (std::int64_t begin = next.load(); begin < share.end;) {
        const std::int64_t end = std::min(begin + std::max((share.end - begin) / 3, least), share.end);
        if (!next.compare_exchange_weak(begin, end)) continue;
        body(begin, end);
        begin = next.load();
      }
    }
  });
}

}  // namespace sumexp
