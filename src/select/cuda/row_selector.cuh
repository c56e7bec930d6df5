#pragma once

#include "select/cuda/sections.cuh"

namespace sumexp::gpu {

// Of the largest power of two within `count`, or 0.
__device__ __forceinline__ int bits_within(int count) { return 31 - __clz(count | 1); }

inline constexpr int kCountedTogether = 4;

// Calls `ranked(keys above it, key)` once for each key. Zeros follow the keys, up to a multiple of kCountedTogether.
// The whole block calls this, and threads to spare share the counting.
template <class Key, class Ranked>
__device__ __forceinline__ void rank_each(const Key* keys, int count, Ranked&& ranked) {
  const int threads = static_cast<int>(blockDim.x);
  const int lane_bits = max(min(bits_within(threads) - bits_within(2 * count - 1), bits_within(count) - 3), 0);
  const int lane = static_cast<int>(threadIdx.x) & ((1 << lane_bits) - 1);
  SUMEXP_NO_UNROLL
  for (int first = static_cast<int>(threadIdx.x & ~31U) >> lane_bits; first < count; first += threads >> lane_bits) {
    const int at = first + (static_cast<int>(threadIdx.x % 32) >> lane_bits);
    const Key key = keys[min(at, count - 1)];
    int above = 0;
#pragma unroll 2
    for (int i = lane; i * kCountedTogether < count; i += 1 << lane_bits) {
      struct alignas(uint4) Group {
        Key keys[kCountedTogether];
      };
      const Group group = reinterpret_cast<const Group*>(keys)[i];
      for (const Key& other : group.keys) above += other > key ? 1 : 0;
    }
    above = sum_lanes(above, lane_bits);
    if (at < count && lane == 0) ranked(above, key);
  }
}

// Finds a folded row's k best places with a whole block.
//
// Groups of threads each offer their best section, so the k-th best offer is a floor that at least k places reach:
// about 1.4 k of them, with 2 k offers. Those are collected and ranked. A section is read again only if its second best
// place reaches the floor too.
template <class T>
class RowSelector {
 public:
  using Key = LongKey<T>;

  __device__ __forceinline__ explicit RowSelector(const ScoredRow<T>& row)
      : row_(row),
        plan_(row.plan),
        k_(static_cast<int>(row.topk.rows.selection.k)),
        candidates_(shared_at<Key>(0)),
        sorted_(candidates_ + plan_.capacity),
        listed_(reinterpret_cast<int*>(sorted_ + k_)) {}

  // Leaves them in shared memory, in order.
  __device__ __forceinline__ const Key* select() {
    offer();
    int count = plan_.threads >> plan_.group_bits;
    SUMEXP_NO_UNROLL
    for (bool is_complete = false;;) {
      if (thread() == 0) shared().arrivals = shared().listed = 0;
      rank_each(candidates_, count, [&](int above, const Key& key) {
        if (is_complete && above < k_) sorted_[above] = key;
        if (above == k_ - 1 && key) shared().floor = key;
      });
      __syncthreads();
      if (is_complete) return sorted_;
      floor_ = shared().floor;
      list_sections();
      __syncthreads();
      const int listed = shared().listed;
      read_sections(min(listed, plan_.capacity));
      __syncthreads();
      const int arrivals = shared().arrivals;
      const int sampled = (arrivals + (1 << sample_bits_) - 1) >> sample_bits_;
      count = min(sampled, plan_.capacity);
      if (thread() < (-count & (kCountedTogether - 1))) candidates_[count + thread()] = {};
      __syncthreads();

      // Where there is no room for all, as in a sorted row, the k-th best of a sample raises the floor.
      is_complete = count == arrivals && listed <= plan_.capacity;
      if (is_complete) continue;
      const int expected = count == sampled && count >= k_ ? k_ << sample_bits_ : arrivals;
      sample_bits_ = expected > plan_.capacity ? bits_within((expected - 1) / plan_.capacity) + 1 : 0;
    }
  }

 private:
  struct Shared {
    Key floor;
    int arrivals;
    int listed;
  };

  __device__ static Shared& shared() {
    __shared__ Shared values;
    return values;
  }
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }

  __device__ __forceinline__ void offer() const {
    ops::Rank<T> best = 0;
    int best_section = thread();
#pragma unroll 4
    for (int section = thread(); section < plan_.sections.divisor(); section += plan_.threads) {
      const ops::Rank<T> rank = row_.records[section].best;
      if (rank > best) best = rank, best_section = section;
    }
    // No place of a section comes after its last.
    Key key = either(thread() < plan_.sections.divisor(), Key::of(best, row_.first_of(best_section + 1) - 1), Key{});
    key = join_lanes(key, plan_.group_bits, [](const Key& a, const Key& b) { return better(a, b); });
    if (thread() % (1U << plan_.group_bits) == 0) candidates_[thread() >> plan_.group_bits] = key;
    if (thread() == 0) shared().floor = {};
    __syncthreads();
  }

  __device__ __forceinline__ void collect(const Key& key) const {
    if (floor_ > key) return;
    const int arrival = atomicAdd(&shared().arrivals, 1);
    const int at = arrival >> sample_bits_;
    if (at << sample_bits_ == arrival && at < plan_.capacity) candidates_[at] = key;
  }

  __device__ __forceinline__ void list_sections() const {
#pragma unroll 2
    for (int section = thread(); section < plan_.sections.divisor(); section += plan_.threads) {
      const SectionRecord<T> record = row_.records[section];
      if (record.best < floor_.rank()) continue;
      const std::int64_t first = row_.first_of(section);
      if (record.second < floor_.rank()) {
        collect(Key::of(record.best, first + record.best_place));
      } else if (!(floor_ > Key::of(record.best, max(first, std::int64_t{0})))) {
        const int at = atomicAdd(&shared().listed, 1);
        if (at < plan_.capacity) listed_[at] = section;
      }
    }
  }

  __device__ __forceinline__ void read_sections(int listed) const {
    SUMEXP_NO_UNROLL
    for (int pack = thread(); pack < listed << row_.pack_bits(); pack += plan_.threads) {
      row_.for_each_place(listed_[pack >> row_.pack_bits()], pack & ((1 << row_.pack_bits()) - 1), floor_.rank(),
                          [&](int /*i*/, const Key& key) { collect(key); });
    }
  }

  const ScoredRow<T>& row_;
  const plan::LongRows& plan_;
  int k_;
  Key* candidates_;
  Key* sorted_;
  int* listed_;
  Key floor_{};
  int sample_bits_ = 0;  // one arrival in 2^n is kept
};

}  // namespace sumexp::gpu
