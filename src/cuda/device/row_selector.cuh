#pragma once

#include "cuda/device/tile_row.cuh"
#include "ops/topk.hpp"
#include "plan/topk_plan.hpp"

namespace sumexp::gpu {

template <class T>
using TopkVariant = Variant<ops::LogSoftmax, T, General>;

// Reads a row's places straight from global memory.
template <class T>
struct GlobalRow {
  const TileArguments<T>& arguments;
  RowValues<TopkVariant<T>> values;
  std::int64_t length;
  ops::Scaling<T> scaling;

  template <class Index, int N>
  __device__ __forceinline__ void load(const Index (&indices)[N], ops::Place<T> (&places)[N]) const {
    load_places<TopkVariant<T>>(places, arguments.plan, arguments.settings.softcap != 0, scaling, arguments.constants,
                                [&]<class Stored>(Stored, Slot slot, auto&& keep) {
#pragma unroll
                                  for (int i = 0; i < N; ++i)
                                    keep(i, *reinterpret_cast<const Stored*>(values.address(slot, indices[i])));
                                });
#pragma unroll
    for (int i = 0; i < N; ++i) ops::hide(places[i], indices[i] >= static_cast<Index>(length));
  }
};

// Finds a row's top places, a batch at a time. plan/topk_plan.hpp says how. A whole block goes through it together.
// A Key has a place's rank above its inverted index, so no two are equal and the greater comes first.
template <class T, class Key>
class RowSelector {
 public:
  using Index = std::conditional_t<sizeof(Key) == 8, std::uint32_t, std::uint64_t>;
  using State = ops::State<ops::LogSoftmax, T>;

  __device__ __forceinline__ RowSelector(const GlobalRow<T>& row, const plan::SelectionPlan& plan, int lane, int slot)
      : row_(row),
        plan_(plan),
        lane_(lane),
        lanes_(row.arguments.plan.map.lanes()),
        keys_(shared_at<Key>(plan.rows_offset + slot * plan.row_bytes)) {}

  // Writes the indices of the k top places.
  __device__ __forceinline__ void select() {
    for (std::int64_t done = 0; done < plan_.selection.k; done += plan_.batch) {
      select_batch(done, static_cast<int>(min(plan_.selection.k - done, std::int64_t{plan_.batch})));
      ceiling_ = last_selected();
    }
  }

 private:
  static constexpr int kPack = 8;
  static constexpr int kIndexBits = 8 * sizeof(Index);

  __device__ static Key make_key(ops::Rank<T> rank, Index index) { return Key{rank} << kIndexBits | Index(~index); }
  __device__ static Key greater(Key a, Key b) { return a > b ? a : b; }

  __device__ Key* samples() const { return keys_; }
  __device__ Key* candidates() const { return keys_ + lanes_; }
  __device__ int capacity() const { return 2 * lanes_; }
  __device__ Key& sampled_floor() const { return keys_[3 * lanes_]; }
  __device__ Key& collected_floor() const { return keys_[3 * lanes_ + 1]; }
  __device__ Key& last_selected() const { return keys_[3 * lanes_ + 2]; }
  __device__ int* listed_parts() const { return reinterpret_cast<int*>(keys_ + plan::selection_keys(lanes_)); }
  __device__ int& listed_count() const { return listed_parts()[lanes_]; }
  __device__ int& candidate_count() const { return listed_parts()[lanes_ + 1]; }

  __device__ static int count_above(Key key, const Key* keys, int count) {
    int above = 0;
#pragma unroll 4
    for (int i = 0; i < count; ++i) above += keys[i] > key ? 1 : 0;
    return above;
  }

  // What a part's state tells of its best key: it is at least the first of these, and at most the second.
  struct Bounds {
    Key least;
    Key most;
  };

  __device__ Bounds bounds_of(int part) const {
    const State state = *reinterpret_cast<const State*>(row_.values.address(kStatesIn, part));
    const Index first = static_cast<Index>(part) * plan_.part_places.divisor();
    const Index last = first + min(static_cast<Index>(plan_.width - 1 - first), Index(plan_.part_places.divisor() - 1));
    ops::Place<T> peak;
    peak.key = state.peaks()[0];
    const ops::Rank<T> rank = ops::rank_of(peak);
    const bool is_finite = ops::SplitTotal::total(state.sums()) < static_cast<T>(ops::kInfinity);
    return {peak.key == static_cast<T>(-ops::kHighest<T>) ? 0 : make_key(rank, last),
            is_finite ? make_key(rank, first) : ~Key{0}};
  }

  // Goes over the places from `floor` to below the ceiling, and returns this lane's best.
  __device__ __forceinline__ Key scan(Key floor, bool is_active, bool collects) {
    Key best = 0;
    SUMEXP_NO_UNROLL
    for (int first_part = 0; first_part < plan_.parts; first_part += lanes_) {
      const int listed = plan_.parts == 1 ? 1 : list_parts(first_part + lane_, floor);
      const int total = is_active ? listed * plan_.part_places.divisor() : 0;
      SUMEXP_NO_UNROLL
      for (int first = lane_; first < total; first += kPack * lanes_) {
        Index indices[kPack];
        bool exists[kPack];
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          indices[i] = first + i * lanes_;
          exists[i] = first + i * lanes_ < total;
          if (plan_.parts > 1 && exists[i]) {
            const auto [entry, place] = plan_.part_places.divide(first + i * lanes_);
            indices[i] = static_cast<Index>(listed_parts()[entry]) * plan_.part_places.divisor() + place;
            exists[i] = indices[i] < static_cast<Index>(plan_.width);
          }
          if (!exists[i]) indices[i] = 0;
        }
        ops::Place<T> places[kPack];
        row_.load(indices, places);
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          const Key key = make_key(ops::rank_of(places[i]), indices[i]);
          if (!exists[i] || key < floor || key > ceiling_ - 1) continue;
          best = greater(best, key);
          if (!collects) continue;
          const int at = atomicAdd(&candidate_count(), 1);
          if (at < capacity()) candidates()[at] = key;
        }
      }
    }
    return best;
  }

  // Lists the parts, one offered by each lane, that may reach the floor.
  __device__ __forceinline__ int list_parts(int part, Key floor) {
    const bool may_reach = part < plan_.parts && bounds_of(part).most >= floor;
    __syncthreads();
    if (lane_ == 0) listed_count() = 0;
    __syncthreads();
    if (may_reach) listed_parts()[atomicAdd(&listed_count(), 1)] = part;
    __syncthreads();
    return listed_count();
  }

  // Each round raises the floor to the wanted-th best of the lanes' samples, and collects what reaches it. If that
  // is more than there is room for, the wanted-th best of those collected raises it for certain.
  __device__ __forceinline__ void select_batch(std::int64_t done, int wanted) {
    if (lane_ == 0) sampled_floor() = collected_floor() = 0;
    Key sample = 0;
    bool has_samples = plan_.floor_from_peaks;
    int sample_count = has_samples ? min(plan_.parts, lanes_) : lanes_;
    for (int part = lane_; has_samples && part < plan_.parts; part += lanes_)
      sample = greater(sample, bounds_of(part).least);
    bool is_active = row_.values.position.exists;
    SUMEXP_NO_UNROLL
    while (true) {
      Key floor = 0;
      if (has_samples) {
        samples()[lane_] = sample;
        if (lane_ == 0) candidate_count() = 0;
        __syncthreads();
        if (sample != 0 && count_above(sample, samples(), sample_count) == wanted - 1) sampled_floor() = sample;
        __syncthreads();
        floor = greater(sampled_floor(), collected_floor());
      }
      sample = scan(floor, is_active, has_samples);
      sample_count = lanes_;
      if (has_samples) {
        __syncthreads();
        is_active = is_active && !rank_candidates(done, wanted);
        if (__syncthreads_or(is_active) == 0) return;
      }
      has_samples = true;
    }
  }

  // Returns true if they were all there, so that the batch is done.
  __device__ __forceinline__ bool rank_candidates(std::int64_t done, int wanted) {
    const bool is_complete = candidate_count() <= capacity();
    const int count = min(candidate_count(), capacity());
    SUMEXP_NO_UNROLL
    for (int i = lane_; i < count; i += lanes_) {
      const Key key = candidates()[i];
      const int above = count_above(key, candidates(), count);
      if (above == wanted - 1) (is_complete ? last_selected() : collected_floor()) = key;
      if (above < wanted && is_complete) {
        *reinterpret_cast<std::int64_t*>(row_.values.address(kSecondResult, done + above)) =
            Index(~static_cast<Index>(key));
      }
    }
    return is_complete;
  }

  const GlobalRow<T>& row_;
  const plan::SelectionPlan& plan_;
  int lane_;
  int lanes_;
  Key* keys_;
  Key ceiling_ = 0;  // wraps around to no ceiling
};

}  // namespace sumexp::gpu
