#pragma once

#include "select/cuda/topk_row.cuh"

// The sections of long rows: see plan::LongRows.
namespace sumexp::gpu {

template <class T>
struct alignas(uint4) SectionRecord {
  ops::Rank<T> best;
  ops::Rank<T> second;  // no other place ranks higher
  T rest;               // the total of the weights, less the 1 of the best place
  int best_place;       // in the section, if `second` is below `best`

  // The total of the weights under the peak of a place that ranks no lower.
  [[nodiscard]] __device__ __forceinline__ T total_under(ops::Rank<T> rank, const ops::Scaling<T>& scaling) const {
    ops::State<ops::Softmax, T> state{{state_under<T>(best).peaks()[0], 1 + rest}};
    ops::raise_peaks(state, state_under<T>(rank).peaks(), scaling);
    return state.sums()[0];
  }
};

template <class T>
struct LongArguments {
  plan::LongRows plan;
  SectionRecord<T>* records;
  TopkArguments<T> topk;
};

template <class Holding>
struct SectionedRow {
  using T = typename Holding::T;
  using Key = LongKey<T>;

  __device__ __forceinline__ SectionedRow(const LongArguments<T>& arguments, int row)
      : plan(arguments.plan),
        topk(arguments.topk),
        places(TopkRow<Holding, std::int64_t>::at(topk, row)),
        records(arguments.records + std::int64_t{row} * plan.sections.divisor()),
        early_places((static_cast<int>(places.starts[0]) & (plan.alignment - 1)) >> topk.rows[kScores].size_bits) {}

  // A section's first place. It is negative for a first section that starts early, to be aligned.
  [[nodiscard]] __device__ __forceinline__ std::int64_t first_of(std::int64_t section) const {
    return (section << plan.section_bits) - early_places;
  }

  // A section has 2^pack_bits() packs, whose places interleave.
  [[nodiscard]] __device__ __forceinline__ int pack_bits() const { return plan.section_bits - 3; }

  // Calls `body(i, key)` for each place of a pack that lies in the row, and has at least this rank.
  template <class Body>
  __device__ __forceinline__ void for_each_place(std::int64_t section, int pack, ops::Rank<T> least,
                                                 Body&& body) const {
    static_assert(plan::kTopkPack == 1 << 3);
    const std::int64_t first = max(first_of(section), std::int64_t{0}) + pack;
    const std::int64_t end = min(first_of(section + 1), topk.rows.width);
    const auto held = places.template load<plan::kTopkPack>(
        topk, first, pack_bits(), count_before<plan::kTopkPack>(min(end, places.end), first, pack_bits()));
    const int count = count_before<plan::kTopkPack>(end, first, pack_bits());
#pragma unroll
    for (int i = 0; i < plan::kTopkPack; ++i) {
      const ops::Rank<T> rank = held.rank(i, places.scaling.gain);
      if ((rank >= least) & (i < count)) body(i, Key::of(rank, first + (i << pack_bits())));
    }
  }

  const plan::LongRows& plan;
  const TopkArguments<T>& topk;
  TopkRow<Holding, std::int64_t> places;
  SectionRecord<T>* records;
  int early_places;
};

template <class T>
using ScoredRow = SectionedRow<Holding<T, true>>;

}  // namespace sumexp::gpu
