#pragma once

#include "runtime/cuda/dependent_launch.cuh"
#include "select/cuda/sections.cuh"
#include "select/cuda/sorting_network.cuh"

// For a k beyond what one block selects: sorts the keys of long rows in scratch memory. See plan::SortedRuns.
namespace sumexp::gpu {

inline constexpr int kSortThreads = 256;

// A list of keys for each row.
template <class T>
struct KeyLists {
  LongKey<T>* keys = nullptr;
  std::int64_t pitch = 0;

  __device__ LongKey<T>* operator[](std::int64_t row) const { return keys + row * pitch; }
};

template <class Key>
__device__ __forceinline__ void store_pack(Key* list, std::int64_t pack, const KeyPack<Key>& keys) {
  uint4 packets[plan::kTopkPack * sizeof(Key) / sizeof(uint4)];
  memcpy(packets, keys, sizeof(keys));
  auto* to = reinterpret_cast<uint4*>(list + pack * plan::kTopkPack);
#pragma unroll
  for (const uint4& packet : packets) *to++ = packet;
}

template <class T>
struct RunArguments {
  KeyLists<T> runs;
  std::int64_t run_count;
  bool of_sections;      // and not of places
  KeyLists<T> sections;  // whose places to take, if not all
  std::int64_t section_count;
  LongArguments<T> rows;
};

// A warp sorts each run.
template <class T>
__global__ void __launch_bounds__(kSortThreads) sort_runs_kernel(const __grid_constant__ RunArguments<T> arguments) {
  using Key = LongKey<T>;
  const std::int64_t warp = (std::int64_t{blockIdx.x} * kSortThreads + threadIdx.x) / 32;
  const std::int64_t row_number = warp / arguments.run_count;
  await_previous_kernel();
  if (row_number >= arguments.rows.topk.rows.count) return;
  const ScoredRow<T> row(arguments.rows, static_cast<int>(row_number));
  const std::int64_t pack = warp % arguments.run_count * 32 + threadIdx.x % 32;
  KeyPack<Key> keys{};
  if (arguments.of_sections) {
#pragma unroll
    for (int i = 0; i < plan::kTopkPack; ++i) {
      const std::int64_t section = pack * plan::kTopkPack + i;
      if (section < arguments.section_count) keys[i] = Key::of(row.records[section].best, section);
    }
  } else if (const std::int64_t entry = pack >> row.pack_bits(); entry < arguments.section_count) {
    row.for_each_place(arguments.sections.keys == nullptr ? entry : arguments.sections[row_number][entry].index(),
                       static_cast<int>(pack - (entry << row.pack_bits())), 0,
                       [&](int i, const Key& key) { keys[i] = key; });
  }
  sort_list(keys, 32);
  store_pack(arguments.runs[row_number], pack, keys);
}

template <class T>
struct MergeArguments {
  KeyLists<T> from;
  KeyLists<T> to;
  plan::SortedRuns runs;
  plan::FastDivisor pairs;  // a row
  plan::FastDivisor packs;  // a merged run
  int items;
};

// A thread finds how many keys of each run come before its pack of the merged one, and takes the best of those that
// follow. A last run without a partner meets an empty one.
template <class T>
__global__ void __launch_bounds__(kSortThreads) merge_runs_kernel(const __grid_constant__ MergeArguments<T> arguments) {
  using Key = LongKey<T>;
  const int item = static_cast<int>(blockIdx.x * kSortThreads + threadIdx.x);
  const auto [rest, pack] = arguments.packs.divide(item);
  const auto [row, pair] = arguments.pairs.divide(rest);
  const std::int64_t length = arguments.runs.keys;
  const std::int64_t other_length = 2 * pair + 1 < arguments.runs.count ? length : 0;
  const Key* const one = arguments.from[row] + 2 * pair * length;
  const Key* const other = one + length;
  await_previous_kernel();
  if (item >= arguments.items) return;

  const std::int64_t before = std::int64_t{pack} * plan::kTopkPack;
  std::int64_t taken = max(before - other_length, std::int64_t{0});  // of the first run
  for (std::int64_t most = min(before, length); taken < most;) {
    const std::int64_t middle = (taken + most) >> 1;
    const bool is_before = one[middle] > other[before - middle - 1];
    (is_before ? taken : most) = middle + (is_before ? 1 : 0);
  }
  KeyPack<Key> keys;
#pragma unroll
  for (int i = 0; i < plan::kTopkPack; ++i) {
    const std::int64_t mirrored = before - taken + plan::kTopkPack - 1 - i;
    keys[i] = better(taken + i < length ? one[taken + i] : Key{}, mirrored < other_length ? other[mirrored] : Key{});
  }
  sort_bitonic<plan::kTopkPack>(keys, 1);
  store_pack(arguments.to[row], std::int64_t{pair} * arguments.packs.divisor() + pack, keys);
}

}  // namespace sumexp::gpu
