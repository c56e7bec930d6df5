#pragma once

#include "cuda/device/dependent_launch.cuh"
#include "cuda/topk/chunks.cuh"
#include "cuda/topk/sorting_network.cuh"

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

template <class T>
struct RunArguments {
  KeyLists<T> runs;
  std::int64_t run_count;
  bool of_chunks;      // and not of places
  KeyLists<T> chunks;  // whose places to take, if not all
  std::int64_t chunk_count;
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
  if (arguments.of_chunks) {
#pragma unroll
    for (int i = 0; i < plan::kTopkPack; ++i) {
      const std::int64_t chunk = pack * plan::kTopkPack + i;
      if (chunk < arguments.chunk_count) keys[i] = Key::of(row.records[chunk].best, chunk);
    }
  } else if (const std::int64_t entry = pack >> row.pack_bits(); entry < arguments.chunk_count) {
    row.for_each_place(arguments.chunks.keys == nullptr ? entry : arguments.chunks[row_number][entry].index(),
                       static_cast<int>(pack - (entry << row.pack_bits())), 0,
                       [&](int i, const Key& key) { keys[i] = key; });
  }
  sort_list(keys, 32);
#pragma unroll
  for (int i = 0; i < plan::kTopkPack; ++i) arguments.runs[row_number][pack * plan::kTopkPack + i] = keys[i];
}

template <class T>
struct MergeArguments {
  KeyLists<T> from;
  KeyLists<T> to;
  plan::SortedRuns runs;
  std::int64_t merged_keys;
  unsigned blocks_a_run;
  unsigned blocks_a_row;
};

// A thread finds one key's place by a search of the other run. A last run without a partner meets one of zeros.
template <class T>
__global__ void __launch_bounds__(kSortThreads) merge_runs_kernel(const __grid_constant__ MergeArguments<T> arguments) {
  using Key = LongKey<T>;
  const auto [count, length] = arguments.runs;
  const unsigned row = blockIdx.x / arguments.blocks_a_row;
  const unsigned block = blockIdx.x % arguments.blocks_a_row;
  const unsigned run = block / arguments.blocks_a_run;
  const std::int64_t position = std::int64_t{block % arguments.blocks_a_run} * kSortThreads + threadIdx.x;
  await_previous_kernel();
  if (position >= length) return;
  const Key key = run < count ? arguments.from[row][run * length + position] : Key{};
  const Key* const others = arguments.from[row] + (run ^ 1U) * length;
  std::int64_t before = 0;
  for (std::int64_t end = (run ^ 1U) < count ? min(length, arguments.merged_keys - position) : 0; before < end;) {
    const std::int64_t middle = (before + end) / 2;
    const bool is_before = run % 2 == 0 ? others[middle] > key : !(key > others[middle]);  // zeros are equal
    (is_before ? before : end) = middle + (is_before ? 1 : 0);
  }
  if (position + before < arguments.merged_keys)
    arguments.to[row][run / 2 * arguments.merged_keys + position + before] = key;
}

}  // namespace sumexp::gpu
