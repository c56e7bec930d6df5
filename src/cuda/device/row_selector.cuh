#pragma once

#include "cuda/device/row_scanner.cuh"
#include "ops/topk.hpp"

namespace sumexp::gpu {

// Finds a row's top places, a batch at a time. plan/topk_plan.hpp says how. A whole block goes through it together.
// A Key has a place's rank above its inverted index, so no two are equal and the greater comes first.
template <class Variant, class Key>
class RowSelector {
 public:
  using T = typename Variant::T;
  using Index = std::conditional_t<sizeof(Key) == 8, std::uint32_t, std::uint64_t>;
  using Scanner = RowScanner<Variant, Index>;
  using State = ops::State<ops::LogSoftmax, T>;

  __device__ __forceinline__ RowSelector(const Scanner& scanner, int slot)
      : scanner_(scanner),
        values_(scanner.row.values),
        plan_(scanner.plan),
        lane_(scanner.lane),
        lanes_(scanner.arguments.plan.map.lanes()),
        keys_(shared_at<Key>(plan_.rows_offset + slot * plan_.row_bytes)) {}

  // Calls `selected(position, index, place)` in some lane for each of the k top places. `own_peak` is this lane's, if
  // the lanes folded the row themselves.
  template <class Selected>
  __device__ __forceinline__ void select(T own_peak, Selected&& selected) {
    SUMEXP_NO_UNROLL
    for (std::int64_t done = 0; done < plan_.selection.k; done += plan_.batch) {
      const Key offer = plan_.floor_from_peaks ? best_of_peaks()
                                               : offer_of(plan_.parts == 0 && done == 0 ? own_peak : highest_left());
      select_batch(offer, static_cast<int>(min(plan_.selection.k - done, std::int64_t{plan_.batch})),
                   [&](int above, Key key) {
                     ops::Place<T> place;
                     place.key = value_of(key);
                     ops::hide(place, key >> kIndexBits == 0);
                     selected(done + above, Index(~static_cast<Index>(key)), place);
                   });
      ceiling_ = last_selected();
    }
  }

 private:
  static constexpr int kIndexBits = 8 * sizeof(Index);

  __device__ static Key make_key(ops::Rank<T> rank, Index index) { return Key{rank} << kIndexBits | Index(~index); }
  __device__ static Key greater(Key a, Key b) { return a > b ? a : b; }

  __device__ Key* offers() const { return keys_; }
  __device__ Key* candidates() const { return keys_ + lanes_; }
  __device__ int capacity() const { return 2 * lanes_; }
  __device__ Key& offered_floor() const { return keys_[3 * lanes_]; }
  __device__ Key& collected_floor() const { return keys_[3 * lanes_ + 1]; }
  __device__ Key& last_selected() const { return keys_[3 * lanes_ + 2]; }
  __device__ int* listed_parts() const { return reinterpret_cast<int*>(keys_ + plan::selection_keys(lanes_)); }
  __device__ int& listed_count() const { return listed_parts()[lanes_]; }
  __device__ int& candidate_count() const { return listed_parts()[lanes_ + 1]; }

  __device__ static int count_above(Key key, const Key* keys, int count) {
    int above = 0;
#pragma unroll 8
    for (int i = 0; i < count; ++i) above += keys[i] > key ? 1 : 0;
    return above;
  }

  __device__ static T value_of(Key key) { return ops::key_of_rank<T>(static_cast<ops::Rank<T>>(key >> kIndexBits)); }

  // A key just below that of any place with this value, and different for each lane. 0 offers nothing.
  __device__ Key offer_of(T value) const {
    ops::Place<T> place;
    place.key = value;
    const Key key = make_key(ops::rank_of(place), ~Index{0} - 1 - lane_);
    return value > static_cast<T>(-ops::kHighest<T>) && key <= ceiling_ - 1 ? key : 0;
  }

  __device__ State state_of(int part) const {
    return *values_.template address<State>(kStatesIn, static_cast<unsigned>(part));
  }

  __device__ __forceinline__ Key best_of_peaks() const {
    T peak = static_cast<T>(-ops::kInfinity);
    for (int part = lane_; part < plan_.parts; part += lanes_) peak = ops::max(peak, state_of(part).peaks()[0]);
    return offer_of(peak);
  }

  // A peak leaves out NaN and +inf, but the total then shows them.
  __device__ bool may_reach(int part, Key floor) const {
    const State state = state_of(part);
    return !(state.peaks()[0] < value_of(floor) &&
             ops::SplitTotal::total(state.sums()) < static_cast<T>(ops::kInfinity));
  }

  // Calls `body` for this lane's packs of the parts that may reach the floor.
  template <class Body>
  __device__ __forceinline__ void scan(Key floor, bool is_active, Body&& body) const {
    const bool has_parts = plan_.parts > 1;
    int first_part = 0;
    SUMEXP_NO_UNROLL
    do {
      const int listed = has_parts ? list_parts(first_part + lane_, floor) : 1;
      scanner_.for_each_pack(
          is_active ? listed : 0, [&](int entry) { return has_parts ? listed_parts()[entry] : 0; }, body);
    } while ((first_part += lanes_) < plan_.parts);
  }

  __device__ __forceinline__ T highest_left() const {
    T highest = static_cast<T>(-ops::kInfinity);
    const T ceiling = value_of(ceiling_);
    scan(0, values_.position.exists, [&](Index /*first*/, int /*count*/, const auto& pack) {
#pragma unroll
      for (const auto& place : pack) highest = place.key >= ceiling ? highest : ops::max(highest, place.key);
    });
    return highest;
  }

  // Collects the places from the floor to below the ceiling, and returns this lane's best. Few come near, so only
  // those get a key. A comparison with NaN lets any place through.
  __device__ __forceinline__ Key collect(Key floor, bool is_active) const {
    Key best = 0;
    const T lowest = value_of(floor);
    const T highest = value_of(ceiling_);
    scan(floor, is_active, [&](Index first, int count, const auto& pack) {
      unsigned near = 0;
#pragma unroll
      for (int i = 0; i < plan::kScanPack; ++i) near |= pack[i].key < lowest || pack[i].key > highest ? 0U : 1U << i;
      SUMEXP_NO_UNROLL
      for (near &= (1U << count) - 1; near != 0; near &= near - 1) {
        const int turn = __ffs(static_cast<int>(near)) - 1;
        ops::Place<T> place = pack[0];
#pragma unroll
        for (int i = 1; i < plan::kScanPack; ++i) place.key = turn == i ? pack[i].key : place.key;
        const Index index = first + (turn << plan_.team_bits);
        place.hidden = place.key == static_cast<T>(-ops::kInfinity) && scanner_.place_at(index).hidden;
        const Key key = make_key(ops::rank_of(place), index);
        if (key < floor || key > ceiling_ - 1) continue;
        best = greater(best, key);
        const int at = atomicAdd(&candidate_count(), 1);
        if (at < capacity()) candidates()[at] = key;
      }
    });
    return best;
  }

  // Lists the parts, one offered by each lane, that may reach the floor.
  __device__ __forceinline__ int list_parts(int part, Key floor) const {
    const bool is_listed = part < plan_.parts && may_reach(part, floor);
    __syncthreads();
    if (lane_ == 0) listed_count() = 0;
    __syncthreads();
    if (is_listed) listed_parts()[atomicAdd(&listed_count(), 1)] = part;
    __syncthreads();
    return listed_count();
  }

  // Each round raises the floor to the wanted-th best of the lanes' offers, and collects what reaches it. If that is
  // more than there is room for, the wanted-th best of those collected raises it for certain.
  template <class Selected>
  __device__ __forceinline__ void select_batch(Key offer, int wanted, Selected&& selected) {
    if (lane_ == 0) offered_floor() = collected_floor() = 0;
    int offer_count = plan_.floor_from_peaks ? min(plan_.parts, lanes_) : lanes_;
    bool is_active = values_.position.exists;
    SUMEXP_NO_UNROLL
    do {
      offers()[lane_] = offer;
      if (lane_ == 0) candidate_count() = 0;
      __syncthreads();
      if (offer != 0 && count_above(offer, offers(), offer_count) == wanted - 1) offered_floor() = offer;
      __syncthreads();
      offer = collect(greater(offered_floor(), collected_floor()), is_active);
      offer_count = lanes_;
      __syncthreads();
      is_active = is_active && !rank_candidates(wanted, selected);
    } while (__syncthreads_or(is_active) != 0);
  }

  // Returns true if they were all there, so that the batch is done.
  template <class Selected>
  __device__ __forceinline__ bool rank_candidates(int wanted, Selected&& selected) {
    const bool is_complete = candidate_count() <= capacity();
    const int count = min(candidate_count(), capacity());
    SUMEXP_NO_UNROLL
    for (int i = lane_; i < count; i += lanes_) {
      const Key key = candidates()[i];
      const int above = count_above(key, candidates(), count);
      if (above == wanted - 1) (is_complete ? last_selected() : collected_floor()) = key;
      if (above < wanted && is_complete) selected(above, key);
    }
    return is_complete;
  }

  const Scanner& scanner_;
  const RowValues<Variant>& values_;
  const plan::SelectionPlan& plan_;
  int lane_;
  int lanes_;
  Key* keys_;
  Key ceiling_ = 0;  // wraps around to no ceiling
};

}  // namespace sumexp::gpu
