#pragma once

#include "cuda/device/async_copy.cuh"
#include "cuda/device/dependent_launch.cuh"
#include "cuda/topk/sorting_network.cuh"
#include "cuda/topk/topk_row.cuh"

// The chunks of long rows, and the kernel that folds them: see plan::LongRows.
namespace sumexp::gpu {

template <class T>
struct alignas(2 * sizeof(T)) ChunkRecord {
  ops::Rank<T> best;
  T rest;  // the total of the weights, less the 1 of the best place

  [[nodiscard]] __device__ __forceinline__ TopkState<T> state() const {
    return {{state_under<T>(best).peaks()[0], 1, rest}};
  }
};

template <class T>
struct LongArguments {
  plan::LongRows plan;
  ChunkRecord<T>* records;
  TopkArguments<T> topk;
};

template <class Holding>
struct ChunkedRow {
  using T = typename Holding::T;
  using Key = LongKey<T>;

  __device__ __forceinline__ ChunkedRow(const LongArguments<T>& arguments, int row)
      : plan(arguments.plan),
        topk(arguments.topk),
        places(TopkRow<Holding, std::int64_t>::at(topk, row)),
        records(arguments.records + std::int64_t{row} * plan.chunks.divisor()),
        early_places((static_cast<int>(places.starts[0]) & (plan.alignment - 1)) >> plan.element_bits) {}

  // That of the first chunk may be negative.
  [[nodiscard]] __device__ __forceinline__ std::int64_t first_of(std::int64_t chunk) const {
    return (chunk << plan.chunk_bits) - early_places;
  }

  [[nodiscard]] __device__ __forceinline__ Key key_of_chunk(int chunk) const {
    return Key::of(records[chunk].best, chunk);
  }

  // A chunk has 2^pack_bits() packs, whose places interleave.
  [[nodiscard]] __device__ __forceinline__ int pack_bits() const { return plan.chunk_bits - 3; }

  // Calls `body(i, rank, index)` for each place of a pack that lies in the row.
  template <class Body>
  __device__ __forceinline__ void for_each_place(std::int64_t chunk, int pack, Body&& body) const {
    static_assert(plan::kTopkPack == 1 << 3);
    const std::int64_t first = max(first_of(chunk), std::int64_t{0}) + pack;
    const std::int64_t end = min(first_of(chunk + 1), topk.rows.width);
    const auto held = places.template load<plan::kTopkPack>(
        topk, first, pack_bits(), count_before<plan::kTopkPack>(min(end, places.length), first, pack_bits()));
    const int count = count_before<plan::kTopkPack>(end, first, pack_bits());
#pragma unroll
    for (int i = 0; i < plan::kTopkPack; ++i) {
      if (i < count)
        body(i, held.rank(i, places.scaling.gain), static_cast<typename Key::Index>(first) + (i << pack_bits()));
    }
  }

  // How many of N places 2^`step_bits` apart come before `end`.
  template <int N>
  __device__ __forceinline__ static int count_before(std::int64_t end, std::int64_t first, int step_bits) {
    return first < end ? static_cast<int>(min(((end - first - 1) >> step_bits) + 1, std::int64_t{N})) : 0;
  }

  const plan::LongRows& plan;
  const TopkArguments<T>& topk;
  TopkRow<Holding, std::int64_t> places;
  ChunkRecord<T>* records;
  int early_places;
};

// A lane's share of the N << lane_bits places from `first` on.
template <int N, class Holding>
__device__ __forceinline__ HeldPack<Holding, N> load_share(const ChunkedRow<Holding>& row, std::int64_t first,
                                                           int lane) {
  const int lane_bits = row.plan.lane_bits;
  const std::int64_t end = first + (N << lane_bits);
  if (!Holding::kScored && first >= 0 && end <= row.places.length) {
    if (row.plan.alignment == 1) return row.places.template load<N>(row.topk, first + lane, lane_bits, N);
    const uint4* vectors = global_at<uint4>(row.places.starts[0] + first * sizeof(typename Holding::Held)) + lane;
    HeldPack<Holding, N> pack;
#pragma unroll
    for (int i = 0; i < pack.kVectors; ++i) pack.set_vector(i, vectors[i << lane_bits]);
    return pack;
  }
  first = max(first, std::int64_t{0}) + lane;
  return row.places.template load<N>(row.topk, first, lane_bits,
                                     row.template count_before<N>(min(end, row.places.length), first, lane_bits));
}

template <class Holding, class T = typename Holding::T>
__global__ void __launch_bounds__(plan::kFoldThreads, sizeof(T) == 4 ? 8 : 6)
    fold_chunks_kernel(const __grid_constant__ LongArguments<T> arguments) {
  constexpr int kPlaces = plan::fold_places(sizeof(typename Holding::Held), Holding::kScored);
  const plan::LongRows& plan = arguments.plan;
  const TopkArguments<T>& topk = arguments.topk;
  const int lane = static_cast<int>(threadIdx.x) & ((1 << plan.lane_bits) - 1);
  const int item =
      static_cast<int>(blockIdx.x * (plan::kFoldThreads >> plan.lane_bits) + (threadIdx.x >> plan.lane_bits));
  const int last_item = topk.rows.count * plan.chunks.divisor() - 1;
  const auto [rest, neighbour] = plan.neighbours.divide(min(item, last_item));
  const auto [group, chunk] = plan.chunks.divide(rest);
  const int row_number = group * plan.neighbours.divisor() + neighbour;
  if (static_cast<int>(blockIdx.x) < plan.early_blocks) {
    const std::int64_t first = (std::int64_t{chunk} << plan.chunk_bits) + lane * kPlaces;
    const std::int64_t start =
        address_of(topk.rows[kScores].data, topk.rows.offset_of(row_number, kScores) + first, 1 << plan.element_bits);
    if (first < topk.rows.width) prefetch_line(global_at<std::byte>(start));
  }
  await_previous_kernel();

  const ChunkedRow<Holding> row(arguments, row_number);
  const ops::Scaling<T>& scaling = row.places.scaling;
  const std::int64_t first = row.first_of(chunk);
  ops::Rank<T> best = 0;
  TopkState<T> state = TopkState<T>::empty();
  SUMEXP_NO_UNROLL
  for (int done = 0; done < 1 << plan.chunk_bits; done += kPlaces << plan.lane_bits) {
    const auto pack = load_share<kPlaces>(row, first + done, lane);
    best =
        join_lanes(max(best, pack.best_rank(scaling.gain)), plan.lane_bits, [](auto a, auto b) { return max(a, b); });
    const T peak = state_under<T>(best).peaks()[0];
    if (done == 0) {
      state.peaks()[0] = peak;
    } else {
      ops::raise_peaks(state, &peak, scaling);
    }
    pack.add_to(state, scaling, topk.constants, topk.rows.selection.log);
  }
  const T at_peak = topk.rows.selection.log ? sum_lanes(state.sums()[0], plan.lane_bits) : T(0);
  const T rest_of_total = (at_peak - 1) + sum_lanes(state.sums()[1], plan.lane_bits);
  // Places past the row's length are held as -inf, which ranks above a hidden place.
  if (lane == 0 && item <= last_item)
    row.records[chunk] = {max(first, std::int64_t{0}) < row.places.length ? best : 0, rest_of_total};
}

}  // namespace sumexp::gpu
