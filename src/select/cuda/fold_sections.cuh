#pragma once

#include "runtime/cuda/dependent_launch.cuh"
#include "select/cuda/sections.cuh"

namespace sumexp::gpu {

// The record of a lane's share of N << lane_bits places, which start at `offset` in the section that starts at `start`.
template <int N, class Holding, class T = typename Holding::T>
__device__ __forceinline__ SectionRecord<T> fold_share(const SectionedRow<Holding>& row, std::int64_t start, int offset,
                                                       int lane) {
  constexpr int kPacketPlaces = sizeof(uint4) / sizeof(typename Holding::Held);
  const int lane_bits = row.plan.lane_bits;
  const std::int64_t first = start + offset;
  const std::int64_t end = first + (N << lane_bits);
  const bool is_whole = !Holding::kScored && first >= 0 && end <= row.places.end;
  const bool in_packets = is_whole && row.plan.alignment > 1;
  HeldPack<Holding, N> pack;
  if (in_packets) {
    const uint4* packets = global_at<uint4>(row.places.starts[0] + first * sizeof(typename Holding::Held)) + lane;
#pragma unroll
    for (int i = 0; i < pack.kPackets; ++i) pack.set_packet(i, packets[i << lane_bits]);
  } else if (is_whole) {
    pack = row.places.template load<N>(row.topk, first + lane, lane_bits, N);
  } else {
    const std::int64_t own_first = max(first, std::int64_t{0}) + lane;
    const int count = count_before<N>(min(end, row.places.end), own_first, lane_bits);
    pack = row.places.template load<N>(row.topk, own_first, lane_bits, count);
    offset += static_cast<int>(own_first - lane - first);
  }

  const ops::Scaling<T>& scaling = row.places.scaling;
  const auto [best, count, i] = pack.take_best(scaling.gain);
  const TopkState<T> state = state_under<T>(best);
  // Those taken weigh 1 each, or nothing if they are -inf. +inf makes a row NaN.
  const T key = ops::key_of_rank<T>(best);
  T rest = key == state.peaks()[0] ? static_cast<T>(count - 1) : static_cast<T>(key > 0 ? ops::kNaN : -1);
#pragma unroll
  for (int n = 0; n < N; ++n) {
    ops::Place<T> place = pack.place(n, scaling);
    ops::weigh(place, state, scaling);
    rest += place.weight[0];
  }
  const unsigned place = in_packets ? ((i / kPacketPlaces << lane_bits) + lane) * kPacketPlaces + i % kPacketPlaces
                                    : (i << lane_bits) + lane;
  return {best, count == 1 ? pack.best_rank(scaling.gain) : best, rest, offset + static_cast<int>(place)};
}

template <class T>
__device__ __forceinline__ SectionRecord<T> join_records(const SectionRecord<T>& a, const SectionRecord<T>& b,
                                                         const ops::Scaling<T>& scaling) {
  const SectionRecord<T> high = b.best > a.best ? b : a;
  const SectionRecord<T> low = b.best > a.best ? a : b;
  return {high.best, max(high.second, low.best), high.rest + low.total_under(high.best, scaling), high.best_place};
}

// Returns true in one of a section's lanes, which is left with the record of them all.
template <class T>
__device__ __forceinline__ bool join_lane_records(SectionRecord<T>& record, int lane_bits,
                                                  const ops::Scaling<T>& scaling) {
  if (lane_bits == 0) return true;
  const auto higher = [](ops::Rank<T> a, ops::Rank<T> b) { return max(a, b); };
  const ops::Rank<T> best = join_lanes(record.best, lane_bits, higher);
  const int first_lane = static_cast<int>(threadIdx.x % 32) >> lane_bits << lane_bits;
  const unsigned holders = __ballot_sync(kWholeWarp, record.best == best) >> first_lane;
  const bool leads = first_lane + __ffs(static_cast<int>(holders)) - 1 == threadIdx.x % 32;
  const T total = record.total_under(best, scaling);
  record.second = join_lanes(leads ? record.second : record.best, lane_bits, higher);
  record.rest = sum_lanes(leads ? record.rest : total, lane_bits);
  return leads;
}

template <class Holding, class T = typename Holding::T>
__global__ void __launch_bounds__(plan::kFoldThreads, sizeof(T) == 4 ? 8 : 6)
    fold_sections_kernel(const __grid_constant__ LongArguments<T> arguments) {
  constexpr int kPlaces = plan::fold_places(sizeof(typename Holding::Held), Holding::kScored);
  const plan::LongRows& plan = arguments.plan;
  const plan::TopkRows& rows = arguments.topk.rows;
  const int lane = static_cast<int>(threadIdx.x) & ((1 << plan.lane_bits) - 1);
  const int item =
      static_cast<int>(blockIdx.x * (plan::kFoldThreads >> plan.lane_bits) + (threadIdx.x >> plan.lane_bits));
  const int last_item = rows.count * plan.sections.divisor() - 1;
  const auto [rest, neighbour] = plan.neighbours.divide(min(item, last_item));
  const auto [group, section] = plan.sections.divide(rest);
  const int row_number = group * plan.neighbours.divisor() + neighbour;
  if (static_cast<int>(blockIdx.x) < plan.prefetch.early_blocks)
    prefetch_share(plan.prefetch, static_cast<int>(blockIdx.x));
  await_previous_kernel();

  const SectionedRow<Holding> row(arguments, row_number);
  const std::int64_t first = row.first_of(section);
  SectionRecord<T> record{};
  SUMEXP_NO_UNROLL
  for (int offset = 0; offset < 1 << plan.section_bits; offset += kPlaces << plan.lane_bits) {
    const SectionRecord<T> share = fold_share<kPlaces>(row, first, offset, lane);
    record = offset == 0 ? share : join_records(record, share, row.places.scaling);
  }
  if (!join_lane_records(record, plan.lane_bits, row.places.scaling) || item > last_item) return;
  // Places past the row's length are held as -inf, which ranks above a hidden place.
  if (max(first, std::int64_t{0}) >= row.places.end) record.best = 0;
  row.records[section] = record;
}

inline constexpr int kJoinedBits = 8;

template <class T>
struct JoinArguments {
  SectionRecord<T>* joined;
  plan::FastDivisor count;  // a row
  LongArguments<T> rows;
};

// Each block, of one warp, joins 2^kJoinedBits successive records.
template <class T>
__global__ void join_sections_kernel(const __grid_constant__ JoinArguments<T> arguments) {
  const auto [row_number, group] = arguments.count.divide(static_cast<int>(blockIdx.x));
  await_previous_kernel();
  const ScoredRow<T> row(arguments.rows, row_number);
  SectionRecord<T> record{0, 0, -1, 0};
  const int end = min((group + 1) << kJoinedBits, row.plan.sections.divisor());
  for (int section = (group << kJoinedBits) + static_cast<int>(threadIdx.x); section < end; section += 32) {
    record = join_records(record, row.records[section], row.places.scaling);
  }
  if (join_lane_records(record, 5, row.places.scaling)) arguments.joined[blockIdx.x] = record;
}

}  // namespace sumexp::gpu
