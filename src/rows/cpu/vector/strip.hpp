#pragma once

#include <utility>

#include "rows/cpu/vector/tile.hpp"
#include "runtime/cpu/vector/stored.hpp"

namespace sumexp::host::SUMEXP_TARGET {

// One row of a tile if vectors run along rows, or else as many rows as there are lanes: a sequence of vectors.
// Indices count from the first visible place.
// `first`, `second` and `out` hold Stored. Vectors across rows may be Partial too, in a tile's last strips.
template <class Operation, class Accumulator, bool kRunsAlong, class Stored = Accumulator>
class Strip {
 public:
  using Op = Operation;
  using T = Accumulator;
  static constexpr bool kAlong = kRunsAlong;
  using V = Vector<T>;
  using State = ops::State<Op, V>;
  static constexpr int kRows = kAlong ? 1 : kLanes<T>;
  static constexpr int kStep = kAlong ? kLanes<T> : 1;  // places a vector

  SUMEXP_INLINE Strip(const Tile<T>& tile, int row)
      : tile_(tile),
        row_(row),
        begin_(kAlong ? tile.visible[row].begin : 0),
        visible_(kAlong ? tile.visible[row].end - begin_ : tile.places),
        scaling_(per_row<ops::Scaling<V>>(tile.inputs)) {
    scaling_.gain = per_row<V>(Plane<const T>{tile.gains, 0});
    if constexpr (Op::kHasTarget) target_ = kAlong ? V(tile.target[row]) - lane_numbers<T>() : load(tile.target + row);
  }

  [[nodiscard]] SUMEXP_INLINE const ops::Scaling<V>& scaling() const { return scaling_; }
  [[nodiscard]] SUMEXP_INLINE int row() const { return row_; }
  [[nodiscard]] SUMEXP_INLINE int begin() const { return Op::kIsSoftmaxFamily ? begin_ : 0; }
  [[nodiscard]] SUMEXP_INLINE int visible() const { return visible_; }
  // The places that fill whole vectors.
  [[nodiscard]] SUMEXP_INLINE int whole() const { return visible_ & -kStep; }

  // The lanes that hold rows of the tile, if vectors run across them.
  [[nodiscard]] SUMEXP_INLINE Partial lanes() const { return {std::min(tile_.rows - row_, kLanes<T>)}; }

  template <class Fields, class Element>
  [[nodiscard]] SUMEXP_INLINE Fields per_row(Plane<Element> plane) const {
    return load_fields<Fields, kAlong>(plane, row_);
  }

  template <class Element>
  [[nodiscard]] SUMEXP_INLINE Element* at(Plane<Element> plane, int index) const {
    return kAlong ? plane.line(row_) + begin() + index : plane.line(index) + row_;
  }

  template <class Span>
  SUMEXP_INLINE void write(V value, int index, Span span) const {
    store_as(value, at(Plane<Stored>{reinterpret_cast<Stored*>(tile_.out.data), tile_.out.pitch}, index), span);
  }

  // A plain tile has neither `keep` nor `slope`.
  template <bool kPlain = false, class Span>
  [[nodiscard]] SUMEXP_INLINE ops::Place<V> read(int index, Span span) const {
    ops::Place<V> place = load_place<kPlain>(index, span);
    ops::apply_gain<Op::kPeaks>(place, scaling_);
    if constexpr (kAlong && std::is_same_v<Span, Partial>) ops::hide<Op::kPeaks>(place, !first_lanes<T>(span.count));
    return place;
  }

  // With its gaps and weights under the peaks of `state`.
  template <bool kPlain = false, class Span>
  [[nodiscard]] SUMEXP_INLINE ops::Place<V> read_weighed(int index, Span span, State state) const {
    if constexpr (Op::kPeaks != 1 || (kAlong && std::is_same_v<Span, Partial>)) {
      ops::Place<V> place = read<kPlain>(index, span);
      ops::weigh(place, state, scaling_);
      return place;
    }
    // The gain is exact, so one instruction can apply it and subtract the peak.
    ops::Place<V> place = load_place<kPlain>(index, span);
    place.key = hn::MulSub(place.key.raw, scaling_.gain.raw, std::exchange(state.peaks()[0], V(T{0})).raw);
    ops::weigh(place, state, scaling_);
    return place;
  }

 private:
  // Loads that the operation does not use are optimized away.
  template <bool kPlain, class Span>
  [[nodiscard]] SUMEXP_INLINE ops::Place<V> load_place(int index, Span span) const {
    ops::Place<V> place;
    if constexpr (Op::kPeaks > 0) place.key = load(at(tile_.keys, index), span);
    if constexpr (Op::kOperands >= 1) {
      if (!Op::kHasTarget || tile_.first) place.first = load_stored(tile_.first, index, span);
    }
    if constexpr (Op::kOperands >= 2) {
      if (!Op::kHasTarget || tile_.second) place.second = load_stored(tile_.second, index, span);
    }
    if constexpr (Op::kHasTarget) place.is_target = target_ == V(static_cast<T>(index));
    if (!kPlain && tile_.keep) place.hidden = load(at(tile_.keep, index), span) == V(T{0});
    if (!kPlain && tile_.slope) place.cap_slope = load(at(tile_.slope, index), span);
    return place;
  }

  template <class Span>
  [[nodiscard]] SUMEXP_INLINE V load_stored(Plane<const T> plane, int index, Span span) const {
    return load_as_vector<T>(at(Plane<const Stored>{reinterpret_cast<const Stored*>(plane.data), plane.pitch}, index),
                             span);
  }

  const Tile<T>& tile_;
  int row_;
  int begin_;
  int visible_;
  ops::Scaling<V> scaling_;
  V target_ = V(T{0});  // less each lane's place within a vector
};

}  // namespace sumexp::host::SUMEXP_TARGET
