#include "rows/cpu/vector/batch.hpp"
#include "rows/cpu/vector/kernels.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

// A running sum takes this many terms before it joins the one above it, in three levels.
constexpr int kTermsPerSum = 16;

template <class Op, class T>
constexpr bool kTriesRough = Op::kRoughSums > 0 && std::is_same_v<T, float>;

// A row whose rough sums were not enough has NaN as its last sum, which a full fold writes last.
template <class Rows, class T>
SUMEXP_INLINE auto is_waiting(const Rows& strip, Plane<T> states) {
  const auto last = strip.template per_row<Vector<T>>(Plane<T>{states.line(Rows::State::kFields - 1), 0});
  return last != last;  // NOLINT(misc-redundant-expression)
}

template <class Rows, int kStrips, class Span, class T>
SUMEXP_INLINE void find_peaks(const Band<Rows, kStrips, Span>& band, Plane<T> states) {
  using V = Vector<T>;
#pragma GCC unroll 2
  for (int peak = 0; peak < Rows::Op::kPeaks; ++peak) {
    auto highest = array_of<kStrips * kDepth<Rows>>([&](int) { return Rows::State::empty().peaks()[peak]; });
    for_each_batch(band, [&](auto depth, int index, auto span) SUMEXP_INLINE_LAMBDA {
      constexpr int kVectors = kStrips * depth;
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) {
        highest[i] = max(ops::key_of(band[i / depth].read(index + i % depth * Rows::kStep, span), peak), highest[i]);
      }
    });
#pragma GCC unroll 4
    for (int i = 1; i < kDepth<Rows>; ++i) highest[0] = max(highest[0], highest[i]);
#pragma GCC unroll 4
    for (int i = 0; i < kStrips; ++i) {
      const V found = ops::finite_peak(highest[i]);
      if constexpr (Rows::kAlong) {
        states.line(peak)[band[i].row()] = max_of_lanes(found);
      } else {
        store(found, states.line(peak) + band[i].row());
      }
    }
  }
}

template <class Op, class V>
SUMEXP_INLINE void add_sums(ops::State<Op, V>& state, const ops::State<Op, V>& part) {
#pragma GCC unroll 8
  for (int i = 0; i < Op::kSums; ++i) state.sums()[i] = state.sums()[i] + part.sums()[i];
}

template <class State, std::size_t kCount>
SUMEXP_INLINE void add_sums(std::array<State, kCount>& states, const std::array<State, kCount>& parts) {
#pragma GCC unroll 4
  for (std::size_t i = 0; i < kCount; ++i) add_sums(states[i], parts[i]);
}

template <bool kRough, class Op, class V>
SUMEXP_INLINE void fold_place(ops::State<Op, V>& state, const ops::Place<V>& place,
                              const ops::Constants<V>& constants) {
  if constexpr (kRough) {
    Op::fold_roughly(state.sums(), place);
  } else if constexpr (Op::kPeaks > 0) {
    Op::fold(state.sums(), place, constants);
  } else {
    // With no exponential to wait for, the chain through the sums sets the pace, so it has only an addition.
    auto single = ops::State<Op, V>::empty();
    Op::fold(single.sums(), place, constants);
    add_sums(state, single);
  }
}

// After a rough fold, a full one writes only to the rows that wait for it.
template <bool kRough, class Rows, int kStrips, class Span, class T>
SUMEXP_INLINE void find_sums(const Band<Rows, kStrips, Span>& band, const Tile<T>& tile, Plane<T> states,
                             Lookaheads& ahead) {
  using V = Vector<T>;
  using Op = typename Rows::Op;
  using State = typename Rows::State;
  const ops::Constants<V> constants = in_all_lanes(*tile.constants);
  const auto peaks = band.template per_strip<State>(states);
  const auto empty = []() SUMEXP_INLINE_LAMBDA {
    return array_of<kStrips>([](int) SUMEXP_INLINE_LAMBDA { return State::empty(); });
  };
  const auto fold_into = [&](auto& sums, auto depth, int index, auto span) SUMEXP_INLINE_LAMBDA {
    constexpr int kVectors = kStrips * depth;
    V weights[kVectors];
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      const ops::Place<V> place = band[i / depth].read_weighed(index + i % depth * Rows::kStep, span, peaks[i / depth]);
      weights[i] = place.weight[0];
      fold_place<kRough>(sums[i / depth], place, constants);
    }
    if (kKeepsWeights<Op> && tile.weights) {
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) store(weights[i], band[0].at(tile.weights, index) + i * kLanes<T>, span);
    }
    ahead.advance<Rows::kAlong, kVectors>();
  };

  constexpr int kShort = kTermsPerSum * Rows::kStep;
  constexpr int kStride = kDepth<Rows> * Rows::kStep;
  const int batched = band[0].whole() & -kStride;
  auto totals = empty();
  for (int index = 0; index < batched;) {
    auto middle = empty();
    for (const int long_end = std::min(index + kTermsPerSum * kShort, batched); index < long_end;) {
      auto running = empty();
      for (const int end = std::min(index + kShort, long_end); index < end; index += kStride) {
        fold_into(running, Count<kDepth<Rows>>(), index, band.span);
      }
      add_sums(middle, running);
    }
    add_sums(totals, middle);
  }
  if constexpr (kStride > 1) {
    for_each_single(band, batched, [&](auto depth, int index, auto span) SUMEXP_INLINE_LAMBDA {
      fold_into(totals, depth, index, span);
    });
  }
  for (int index = band[0].visible(); Rows::kAlong && index + Rows::kStep <= tile.places; index += Rows::kStep) {
    ahead.second.advance<true, 1>();  // hidden places are written too
  }
  ahead.end_strip<Rows::kAlong>();

  constexpr int kSums = kRough ? Op::kRoughSums : Op::kSums;
#pragma GCC unroll 32
  for (int i = 0; i < kStrips * kSums; ++i) {
    const V total = totals[i / kSums].sums()[i % kSums];
    T* field = states.line(State::kLevels + i % kSums) + band[i / kSums].row();
    if constexpr (Rows::kAlong) {
      *field = sum_of_lanes(total);
    } else if constexpr (kTriesRough<Op, T> && !kRough) {
      store(select(is_waiting(band[i / kSums], states), total, load(field)), field);
    } else {
      store(total, field);
    }
  }
}

template <class Rows, class T>
SUMEXP_INLINE void complete_rough_sums(const Tile<T>& tile, Plane<T> states) {
  using V = Vector<T>;
  using State = typename Rows::State;
  for (int row = 0; row < tile.rows; row += kLanes<T>) {
    auto state = load_fields<State, false>(states, row);
    const auto is_enough = Rows::Op::complete(state.sums(), load_fields<ops::Scaling<V>, false>(tile.inputs, row));
    V& last = state.fields[State::kFields - 1];
    last = select(is_enough, last, ops::constant<V>(ops::kNaN));
    store_fields(state, states, row);
  }
  Lookaheads none;
  for_each_band<Rows, false>(tile, [&](const auto& band) SUMEXP_INLINE_LAMBDA {
    if (!all_lanes(!is_waiting(band[0], states))) find_sums<false>(band, tile, states, none);
  });
}

template <class Rows, class T>
void fold(const Tile<T>& shared_tile, Plane<T> states) {
  using Op = typename Rows::Op;
  const Tile<T> tile = shared_tile;
  if constexpr (Op::kPeaks > 0 && Op::kGiven == 0) {
    for_each_band<Rows>(tile, [&](const auto& band) SUMEXP_INLINE_LAMBDA { find_peaks(band, states); });
  }
  Lookaheads ahead = tile.fold_ahead;
  for_each_band<Rows>(
      tile, [&](const auto& band) SUMEXP_INLINE_LAMBDA { find_sums<kTriesRough<Op, T>>(band, tile, states, ahead); });
  if constexpr (kTriesRough<Op, T>) complete_rough_sums<Rows>(tile, states);
  if constexpr (Op::kPicks) {
    for (int row = 0; row < tile.rows; ++row) {
      const auto target = static_cast<int>(tile.target[row]);
      if (target < 0) continue;
      const T key = Rows::kAlong ? tile.keys.line(row)[target] : tile.keys.line(target)[row];
      states.line(Op::kPeaks + ops::kPickedSum)[row] = key * tile.gains[row];
    }
  }
}

}  // namespace

template <class T>
FoldKernel<T> fold_kernel_for(RowOp op, const Tiling& tiling) {
  return visit_strip<T>(op, tiling, []<class Rows>() -> FoldKernel<T> { return fold<Rows, T>; });
}

template FoldKernel<float> fold_kernel_for(RowOp, const Tiling&);
template FoldKernel<double> fold_kernel_for(RowOp, const Tiling&);

}  // namespace sumexp::host::SUMEXP_TARGET
