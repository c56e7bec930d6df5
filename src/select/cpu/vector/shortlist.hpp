#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/layout.hpp"
#include "rows/cpu/vector/tile.hpp"
#include "select/rank.hpp"

namespace sumexp::host::SUMEXP_TARGET {

template <class T>
struct Candidate {
  ops::Rank<T> rank;
  T key;
  std::int64_t index;

  bool operator<(const Candidate& other) const { return rank != other.rank ? rank > other.rank : index < other.index; }
  [[nodiscard]] ops::Place<T> place() const { return {.key = key, .hidden = rank == 0}; }
};

// The best places of one row, among those offered so far. Vectors skip what lies below the k-th best, and the rest
// are sorted as scalars.
template <class T>
class Shortlist {
 public:
  explicit Shortlist(std::int64_t k) : k_(k) {}

  void clear() {
    candidates_.clear();
    bar_ = kNoBar;
  }

  void offer(const Tile<T>& tile, int row, std::int64_t first_index) {
    using V = Vector<T>;
    // Places count from the first visible one.
    const int begin = tile.visible[row].begin;
    const T* keys = tile.keys.line(row) + begin;
    const T gain = tile.gains[row];
    const int visible = tile.visible[row].end - begin;
    const auto add_place = [&](int i, bool hidden) {
      ops::Place<T> place{.key = hidden ? 0 : keys[i] * gain};
      ops::hide(place, hidden);
      candidates_.push_back({ops::rank_of_ordinal(ops::ordinal_of(place)), place.key, first_index + begin + i});
    };
    if (candidates_.empty()) bar_ = first_bar(keys, visible, gain);
    for (int i = -begin; i < 0 && std::ssize(candidates_) < k_; ++i) add_place(i, true);
    const auto fails = [&](int index, auto span)
                           SUMEXP_INLINE_LAMBDA { return load(keys + index, span) * V(gain) <= V(bar_); };
    constexpr int kStride = 4 * kLanes<T>;
    for (int first = 0; first < visible; first += kStride) {
      const auto fails_at = [&](int i) SUMEXP_INLINE_LAMBDA { return fails(first + i * kLanes<T>, Whole{}); };
      if (first + kStride <= visible &&
          hn::AllTrue(Tag<T>(), (fails_at(0) && fails_at(1) && fails_at(2) && fails_at(3)).raw)) [[likely]]
        continue;
      std::uint64_t passing = 0;
      for_each_vector<T>(std::min(kStride, visible - first), [&](int index, auto span) SUMEXP_INLINE_LAMBDA {
        passing |= lane_bits(!fails(first + index, span)) << index;
      });
      for (; passing != 0; passing &= passing - 1) {
        const int i = first + std::countr_zero(passing);
        if (i < visible) add_place(i, tile.keep && tile.keep.line(row)[begin + i] == 0);
      }
      if (std::ssize(candidates_) >= 2 * k_ + kSlack) prune();
    }
    for (int i = visible; begin + i < tile.places && std::ssize(candidates_) < k_; ++i) add_place(i, true);
  }

  // For a list of another part of the row.
  void join(const Shortlist& other) {
    candidates_.insert(candidates_.end(), other.candidates_.begin(), other.candidates_.end());
  }

  const std::vector<Candidate<T>>& sorted() {
    prune();
    std::sort(candidates_.begin(), candidates_.end());
    return candidates_;
  }

 private:
  static constexpr T kNoBar = std::numeric_limits<T>::quiet_NaN();  // which every key passes
  static constexpr int kSlack = 32;

  // Just below the k-th highest of the maxima of interleaved groups, so that at least k places pass.
  [[nodiscard]] T first_bar(const T* keys, int count, T gain) const {
    constexpr int kMostGroups = 512;
    if (2 * k_ > kMostGroups || count < 16 * k_) return kNoBar;
    const int groups = round_up(2 * static_cast<int>(k_), kLanes<T>);
    const Vector<T> lowest = ops::constant<Vector<T>>(-ops::kInfinity);
    T maxima[kMostGroups];
    for (int group = 0; group < groups; group += kLanes<T>) {
      Vector<T> highest = lowest;
      for (int i = group; i + kLanes<T> <= count; i += groups) {
        const Vector<T> key = load(keys + i) * Vector<T>(gain);
        highest = select(key > highest, key, highest);
      }
      store(highest, maxima + group);
    }
    const auto higher = [](T a, T b) { return a > b; };
    std::nth_element(maxima, maxima + k_ - 1, maxima + groups, higher);
    const T bar = std::nextafter(maxima[k_ - 1], -std::numeric_limits<T>::infinity());
    return bar > -ops::kInfinity ? bar : kNoBar;
  }

  void prune() {
    std::nth_element(candidates_.begin(), candidates_.begin() + k_ - 1, candidates_.end());
    candidates_.resize(k_);
    if (candidates_.back().rank != 0) bar_ = candidates_.back().key;
  }

  std::int64_t k_;
  std::vector<Candidate<T>> candidates_;
  T bar_ = kNoBar;  // that a later key must exceed
};

}  // namespace sumexp::host::SUMEXP_TARGET
