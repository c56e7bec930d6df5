// Top-k of rows that are folded in sections: see plan::LongRows.
#include "core/layout.hpp"
#include "select/cuda/fold_sections.cuh"
#include "select/cuda/merge_sort.cuh"
#include "select/cuda/row_selector.cuh"

namespace sumexp::gpu {
namespace {

// The state of the row, or of its selected places. A thread may have many terms, so it sums in double precision.
template <class T>
__device__ __forceinline__ TopkState<T> sum_up(const ScoredRow<T>& row, const LongKey<T>* selected) {
  __shared__ T warp_sums[plan::kMostTopkThreads / 32];
  const Selection& selection = row.topk.rows.selection;
  const LongKey<T> best = selected[0];
  TopkState<T> state = state_under<T>(best.rank());
  double rest = 0;  // but for the 1 of the best place
  if (selection.renormalize) {
    SUMEXP_NO_UNROLL
    for (std::int64_t i = threadIdx.x; i < selection.k; i += row.plan.threads) {
      ops::Place<T> place = selected[i].place();
      ops::weigh(place, state, row.places.scaling);
      rest += i == 0 ? place.weight[0] - 1 : place.weight[0];
    }
  } else {
    const int best_section = static_cast<int>((best.index() + row.early_places) >> row.plan.section_bits);
#pragma unroll 2
    for (int section = static_cast<int>(threadIdx.x); section < row.plan.sections.divisor();
         section += row.plan.threads) {
      const SectionRecord<T> record = row.records[section];
      const T total = record.total_under(best.rank(), row.places.scaling);
      rest += section == best_section ? record.rest : total;
    }
  }
  state.sums()[0] = 1;
  state.sums()[1] = sum_lanes(static_cast<T>(rest), 5);
  if (row.plan.threads == 32) return state;
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = state.sums()[1];
  __syncthreads();
  const int warps = row.plan.threads / 32;
  state.sums()[1] = sum_lanes(warp_sums[threadIdx.x & (warps - 1)], bits_within(warps));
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
  const plan::TopkRows& rows = arguments.rows.topk.rows;
  const ScoredRow<T> row(arguments.rows, row_number);  // whatever came before the fold has ended
  await_previous_kernel();
  const LongKey<T>* const selected =
      arguments.sorted.keys != nullptr ? arguments.sorted[row_number] : RowSelector<T>(row).select();
  const TopkState<T> state = sum_up(row, selected);
  SUMEXP_NO_UNROLL
  for (std::int64_t i = block * blockDim.x + threadIdx.x; i < rows.selection.k;
       i += arguments.blocks_a_row.divisor() * blockDim.x) {
    const std::int64_t offset = rows.offset_of(row_number, kResult) + i * rows[kResult].axis_stride;
    rows.indices[offset] = row.places.index_of(rows, selected[i].index());
    store_floating(rows[kResult].data, rows[kResult].dtype, offset,
                   row.places.value_of(row.topk, selected[i], state, row_number));
  }
}

// Sorts in `lists[0]` and `lists[1]`, and returns the one that has each row's k best keys.
template <class T>
KeyLists<T> sort_keys(const TopkCall& call, RunArguments<T> arguments, std::array<KeyLists<T>, 2> lists) {
  const std::int64_t rows = arguments.rows.topk.rows.count;
  auto runs =
      plan::SortedRuns::of(arguments.section_count << (arguments.of_sections ? 0 : arguments.rows.plan.section_bits));
  arguments.runs = lists[0];
  arguments.run_count = runs.count;
  const auto run_blocks = static_cast<unsigned>(ceil_div<std::int64_t>(rows * runs.count * 32, kSortThreads));
  launch(sort_runs_kernel<T>, arguments, {run_blocks, kSortThreads}, call.limits, call.stream);
  for (; runs.count > 1; runs = runs.merged(call.selection.k), std::swap(lists[0], lists[1])) {
    const plan::SortedRuns merged = runs.merged(call.selection.k);
    const std::int64_t packs = merged.keys / plan::kTopkPack;
    const auto items = static_cast<int>(rows * merged.count * packs);
    launch(
        merge_runs_kernel<T>,
        MergeArguments<T>{lists[0], lists[1], runs, plan::FastDivisor(merged.count), plan::FastDivisor(packs), items},
        {ceil_div<unsigned>(items, kSortThreads), kSortThreads}, call.limits, call.stream);
  }
  return lists[0];
}

// Leaves far fewer records, which serve only for the rows' totals.
template <class T>
void join_sections(const TopkCall& call, LongArguments<T>& rows, void* space) {
  const plan::FastDivisor count(ceil_div(rows.plan.sections.divisor(), 1 << kJoinedBits));
  const JoinArguments<T> arguments{static_cast<SectionRecord<T>*>(space), count, rows};
  launch(join_sections_kernel<T>, arguments, {static_cast<unsigned>(rows.topk.rows.count * count.divisor()), 32},
         call.limits, call.stream);
  rows.records = arguments.joined;
  rows.plan.sections = count;
  rows.plan.section_bits += kJoinedBits;
}

template <class T>
KeyLists<T> sort_places(const TopkCall& call, LongArguments<T>& rows, std::byte* scratch) {
  const auto list = [&](int i) {
    auto* const keys = reinterpret_cast<LongKey<T>*>(scratch + rows.plan.lists_offset);
    return KeyLists<T>{keys + i * rows.topk.rows.count * rows.plan.list_keys, rows.plan.list_keys};
  };
  const std::int64_t sections = rows.plan.sections.divisor();
  KeyLists<T> listed;
  if (rows.plan.sorted_sections < sections)
    listed = sort_keys<T>(call, {{}, 0, true, {}, sections, rows}, {list(0), list(1)});
  const int spare = listed.keys == list(0).keys ? 0 : 1;
  const KeyLists<T> sorted =
      sort_keys<T>(call, {{}, 0, false, listed, rows.plan.sorted_sections, rows}, {list(1 - spare), list(2)});
  if (sections > 8 * rows.plan.threads) join_sections(call, rows, list(spare).keys);
  return sorted;
}

template <class T>
void finish_rows(const TopkCall& call, LongArguments<T> rows, std::byte* scratch) {
  const plan::LongRows& plan = rows.plan;
  const KeyLists<T> sorted = plan.list_keys > 0 ? sort_places(call, rows, scratch) : KeyLists<T>{};
  // Each block sums up its whole row, so a row has few of them.
  const std::int64_t blocks_a_row =
      std::min<std::int64_t>(ceil_div<std::int64_t>(call.selection.k, 4 * plan.threads), 128);
  const FinishArguments<T> arguments{sorted, plan::FastDivisor(blocks_a_row), rows};
  launch(finish_rows_kernel<T>, arguments,
         {static_cast<unsigned>(rows.topk.rows.count * blocks_a_row), plan.threads, plan.shared_bytes}, call.limits,
         call.stream);
}

}  // namespace

void select_in_long_rows(const TopkCall& call, const plan::LongRows& plan, void* scratch) {
  visit_holding(plan.held, [&]<class Holding>(Holding) {
    using T = typename Holding::T;
    const LongArguments<T> rows{plan, static_cast<SectionRecord<T>*>(scratch), TopkArguments<T>(call)};
    launch(fold_sections_kernel<Holding>, rows, {static_cast<unsigned>(plan.fold_blocks), plan::kFoldThreads},
           call.limits, call.stream);
    finish_rows(call, rows, static_cast<std::byte*>(scratch));
  });
}

}  // namespace sumexp::gpu
