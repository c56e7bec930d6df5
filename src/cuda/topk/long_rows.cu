// Top-k of rows that are folded in chunks: see plan::LongRows.
#include "core/layout.hpp"
#include "cuda/topk/block_selector.cuh"
#include "cuda/topk/merge_sort.cuh"

namespace sumexp::gpu {
namespace {

template <class T>
using ScoredRow = ChunkedRow<Holding<T, true>>;

// Leaves the row's k best keys in shared memory.
template <class T>
__device__ __forceinline__ const LongKey<T>* select_places(const ScoredRow<T>& row, int k) {
  using Key = LongKey<T>;
  __shared__ typename BlockSelector<Key>::Shared shared;
  Key* const best_chunks = shared_at<Key>(0);
  Key* const best_places = best_chunks + k;
  const BlockSelector<Key> selector(shared, best_places + k, row.plan.capacity);
  const int thread = static_cast<int>(threadIdx.x);

  const int chunks = row.plan.chunks.divisor();
  const int listed = min(k, chunks);
  selector.select(best_chunks, listed, {}, chunks, [&](auto&& body) {
#pragma unroll 4
    for (int chunk = thread; chunk < chunks; chunk += row.plan.threads) body(row.records[chunk].best, chunk);
  });

  // If every chunk is listed, the last may lie past the row's end, and promise no place.
  const Key last = best_chunks[listed - 1];
  const std::int64_t last_place = min(row.first_of(last.index() + 1), row.topk.rows.width) - 1;
  const Key floor = k < chunks ? Key::of(last.rank(), last_place) : Key{};
  const int packs = listed << row.pack_bits();
  selector.select(best_places, k, floor, packs, [&](auto&& body) {
    SUMEXP_NO_UNROLL
    for (int pack = thread; pack < packs; pack += row.plan.threads) {
      row.for_each_place(best_chunks[pack >> row.pack_bits()].index(), pack & ((1 << row.pack_bits()) - 1),
                         [&](int /*i*/, auto rank, auto index) { body(rank, index); });
    }
  });
  return best_places;
}

// The state of the row, or of its selected places. A thread may have many terms, so it sums in double precision.
template <class T>
__device__ __forceinline__ TopkState<T> sum_up(const ScoredRow<T>& row, const LongKey<T>* selected) {
  __shared__ double warp_sums[2][plan::kMostTopkThreads / 32];
  const Selection& selection = row.topk.rows.selection;
  TopkState<T> state = state_under<T>(selected[0].rank());
  double sums[2] = {0, 0};
  const auto add = [&](const TopkState<T>& part) { sums[0] += part.sums()[0], sums[1] += part.sums()[1]; };
  if (selection.renormalize) {
    SUMEXP_NO_UNROLL
    for (std::int64_t i = threadIdx.x; i < selection.k; i += row.plan.threads) {
      TopkState<T> part = state;
      add_selected(part, selected[i].place(), row.places.scaling, row.topk.constants);
      add(part);
    }
  } else {
#pragma unroll 2
    for (int chunk = static_cast<int>(threadIdx.x); chunk < row.plan.chunks.divisor(); chunk += row.plan.threads) {
      TopkState<T> part = row.records[chunk].state();
      ops::raise_peaks(part, state.peaks(), row.places.scaling);
      add(part);
    }
  }
  const int lane = static_cast<int>(threadIdx.x % 32);
  for (int i = 0; i < 2; ++i) {
    const double sum = sum_lanes(sums[i], 5);
    if (lane == 0) warp_sums[i][threadIdx.x / 32] = sum;
  }
  __syncthreads();
  for (int i = 0; i < 2; ++i) {
    state.sums()[i] = static_cast<T>(sum_lanes(lane < row.plan.threads / 32 ? warp_sums[i][lane] : 0, 5));
  }
  return state;
}

template <class T>
struct FinishArguments {
  KeyLists<T> sorted;  // if the places are selected already
  plan::FastDivisor blocks_a_row;
  LongArguments<T> rows;
};

template <class T>
__global__ void __launch_bounds__(plan::kMostTopkThreads, sizeof(T) == 4 ? 2 : 1)
    finish_rows_kernel(const __grid_constant__ FinishArguments<T> arguments) {
  const auto [row_number, block] = arguments.blocks_a_row.divide(static_cast<int>(blockIdx.x));
  const std::int64_t k = arguments.rows.topk.rows.selection.k;
  await_previous_kernel();
  const ScoredRow<T> row(arguments.rows, row_number);
  const LongKey<T>* const selected =
      arguments.sorted.keys != nullptr ? arguments.sorted[row_number] : select_places(row, static_cast<int>(k));
  const TopkState<T> state = sum_up(row, selected);
  SUMEXP_NO_UNROLL
  for (std::int64_t i = block * blockDim.x + threadIdx.x; i < k; i += arguments.blocks_a_row.divisor() * blockDim.x) {
    write_selected(row.topk, row.places, row.topk.rows.offset_of(row_number, kResult), i, selected[i], state);
  }
}

// Sorts in `lists[0]` and `lists[1]`, and returns the one that has each row's k best keys.
template <class T>
KeyLists<T> sort_keys(const TopkCall& call, RunArguments<T> arguments, std::array<KeyLists<T>, 2> lists) {
  const std::int64_t rows = arguments.rows.topk.rows.count;
  auto runs = plan::SortedRuns::of(arguments.chunk_count << (arguments.of_chunks ? 0 : arguments.rows.plan.chunk_bits));
  arguments.runs = lists[0];
  arguments.run_count = runs.count;
  const auto run_blocks = static_cast<unsigned>(ceil_div<std::int64_t>(rows * runs.count * 32, kSortThreads));
  launch(sort_runs_kernel<T>, arguments, {run_blocks, kSortThreads}, call.limits, call.stream);
  for (; runs.count > 1; runs = runs.merged(call.selection.k), std::swap(lists[0], lists[1])) {
    const plan::SortedRuns merged = runs.merged(call.selection.k);
    const auto blocks_a_run = static_cast<unsigned>(ceil_div<std::int64_t>(runs.keys, kSortThreads));
    const auto blocks_a_row = static_cast<unsigned>(2 * merged.count * blocks_a_run);
    launch(merge_runs_kernel<T>, MergeArguments<T>{lists[0], lists[1], runs, merged.keys, blocks_a_run, blocks_a_row},
           {static_cast<unsigned>(rows * blocks_a_row), kSortThreads}, call.limits, call.stream);
  }
  return lists[0];
}

template <class T>
KeyLists<T> sort_places(const TopkCall& call, const LongArguments<T>& rows, std::byte* scratch) {
  const auto list = [&](int i) {
    auto* const keys = reinterpret_cast<LongKey<T>*>(scratch + rows.plan.lists_offset);
    return KeyLists<T>{keys + i * rows.topk.rows.count * rows.plan.list_keys, rows.plan.list_keys};
  };
  const std::int64_t chunks = rows.plan.chunks.divisor();
  KeyLists<T> listed;
  if (call.selection.k < chunks) listed = sort_keys<T>(call, {{}, 0, true, {}, chunks, rows}, {list(0), list(1)});
  return sort_keys<T>(call, {{}, 0, false, listed, std::min(chunks, call.selection.k), rows},
                      {list(listed.keys == list(0).keys ? 1 : 0), list(2)});
}

template <class T>
void finish_rows(const TopkCall& call, const LongArguments<T>& rows, std::byte* scratch) {
  const plan::LongRows& plan = rows.plan;
  // Each block sums up its whole row, so a row has few of them.
  const std::int64_t blocks_a_row =
      std::min<std::int64_t>(ceil_div<std::int64_t>(call.selection.k, 8 * plan.threads), 64);
  const FinishArguments<T> arguments{plan.list_keys > 0 ? sort_places(call, rows, scratch) : KeyLists<T>{},
                                     plan::FastDivisor(blocks_a_row), rows};
  launch(finish_rows_kernel<T>, arguments,
         {static_cast<unsigned>(rows.topk.rows.count * blocks_a_row), plan.threads, plan.shared_bytes}, call.limits,
         call.stream);
}

}  // namespace

void select_in_long_rows(const TopkCall& call, const plan::LongRows& plan, void* scratch) {
  visit_holding(plan.held, [&]<class Holding>(Holding) {
    using T = typename Holding::T;
    const LongArguments<T> rows{plan, static_cast<ChunkRecord<T>*>(scratch), TopkArguments<T>(call)};
    launch(fold_chunks_kernel<Holding>, rows, {static_cast<unsigned>(plan.fold_blocks), plan::kFoldThreads},
           call.limits, call.stream);
    finish_rows(call, rows, static_cast<std::byte*>(scratch));
  });
}

}  // namespace sumexp::gpu
