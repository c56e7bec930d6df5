#include "cpu/vector/kernels.hpp"

#include "cpu/vector/strip.hpp"
#include "ops/row_ops.hpp"

// Each kernel works on a copy of its Tile, which stores cannot alias.
namespace sumexp::host::SUMEXP_TARGET {
namespace {

// A running sum takes this many terms before it joins the one above it, in three levels.
constexpr int kTermsPerSum = 16;
constexpr int kMostBriefTerms = 24;

template <class Op>
constexpr bool kKeepsWeights = Op::kEmitsWeight && Op::kPeaks == 1;

template <class Rows, bool kBrief, class T>
SUMEXP_INLINE void find_peaks(const Tile<T>& tile, int row, Plane<T> states) {
  using V = Vector<T>;
  using Op = typename Rows::Op;
  constexpr int kChains = 4;
  const Rows strip(tile, row);
#pragma GCC unroll 2
  for (int peak = 0; peak < Op::kPeaks; ++peak) {
    const V lowest = Rows::State::empty().peaks()[peak];
    V highest[kChains] = {lowest, lowest, lowest, lowest};
    const auto take = [&](int index, auto span, int chain = 0) SUMEXP_INLINE_LAMBDA {
      highest[chain] = max(ops::key_of(strip.read(index, span), peak), highest[chain]);
    };
    int index = 0;
    for (; !kBrief && index + kChains * Rows::kStep <= strip.whole(); index += kChains * Rows::kStep) {
#pragma GCC unroll 4
      for (int chain = 0; chain < kChains; ++chain) take(index + chain * Rows::kStep, Whole{}, chain);
    }
    for (; index < strip.whole(); index += Rows::kStep) take(index, Whole{});
    strip.with_tail(take);
    const V found =
        ops::finite_peak(kBrief ? highest[0] : max(max(highest[0], highest[1]), max(highest[2], highest[3])));
    if constexpr (Rows::kAlong) {
      states.line(peak)[row] = max_of_lanes(found);
    } else {
      store(found, states.line(peak) + row);
    }
  }
}

template <class Rows, bool kBrief, class T>
SUMEXP_INLINE void find_sums(const Tile<T>& tile, int row, Plane<T> states, Lookaheads& ahead) {
  using V = Vector<T>;
  using Op = typename Rows::Op;
  using State = typename Rows::State;
  const Rows strip(tile, row);
  const ops::Constants<V> constants = in_all_lanes(*tile.constants);
  const auto peaks = strip.template per_row<State>(states);
  const auto add = [](State& state, const State& part) SUMEXP_INLINE_LAMBDA {
#pragma GCC unroll 8
    for (int i = 0; i < Op::kSums; ++i) state.sums()[i] = state.sums()[i] + part.sums()[i];
  };
  const auto fold_into = [&](State& state, int index, auto span) SUMEXP_INLINE_LAMBDA {
    ops::Place<V> place = strip.read(index, span);
    ops::weigh(place, peaks, strip.scaling());
    if constexpr (kKeepsWeights<Op>) {
      if (tile.weights) store(place.weight[0], strip.at(tile.weights, index), span);
    }
    if constexpr (Op::kPeaks > 0) {
      Op::fold(state.sums(), place, constants);
    } else {
      // With no exponential to wait for, the chain through the sums sets the pace, so it has only an addition.
      State single = State::empty();
      Op::fold(single.sums(), place, constants);
      add(state, single);
    }
    ahead.advance<Rows::kAlong>();
    if constexpr (Op::kOperands + Op::kPeaks > 1 && !Op::kHasTarget) ahead.second_input.advance<Rows::kAlong>();
  };

  constexpr int kShort = kTermsPerSum * Rows::kStep;
  State total = State::empty();
  strip.with_tail([&](int index, Partial span) SUMEXP_INLINE_LAMBDA { fold_into(total, index, span); });
  for (int index = 0; kBrief && index < strip.whole(); index += Rows::kStep) fold_into(total, index, Whole{});
  for (int index = 0; !kBrief && index < strip.whole();) {
    State middle = State::empty();
    for (const int long_end = std::min(index + kTermsPerSum * kShort, strip.whole()); index < long_end;) {
      State running = State::empty();
      for (const int end = std::min(index + kShort, long_end); index < end; index += Rows::kStep) {
        fold_into(running, index, Whole{});
      }
      add(middle, running);
    }
    add(total, middle);
  }
  if (Rows::kAlong && tile.is_folded)
    ahead.output.rush((tile.places - strip.visible()) / Rows::kStep);  // the hidden places
#pragma GCC unroll 8
  for (int i = 0; i < Op::kSums; ++i) {
    if constexpr (Rows::kAlong) {
      states.line(Op::kPeaks + i)[row] = sum_of_lanes(total.sums()[i]);
    } else {
      store(total.sums()[i], states.line(Op::kPeaks + i) + row);
    }
  }
}

// A brief tile has so few vectors a strip that one running sum takes them, and setting up more would cost more.
template <class Rows, bool kBrief, class T>
void fold_tile(const Tile<T>& shared_tile, Plane<T> states) {
  const Tile<T> tile = shared_tile;
  using Op = typename Rows::Op;
  if constexpr (Op::kPeaks > 0) {
    for (int row = 0; row < tile.rows; row += Rows::kRows) find_peaks<Rows, kBrief>(tile, row, states);
  }
  Lookaheads ahead = tile.ahead;
  for (int row = 0; row < tile.rows; row += Rows::kRows) {
    find_sums<Rows, kBrief>(tile, row, states, ahead);
    ahead.end_strip<Rows::kAlong>();
  }
  if constexpr (Op::kPicks) {
    for (int row = 0; row < tile.rows; ++row) {
      const auto target = static_cast<int>(tile.target[row]);
      if (target < 0) continue;
      const T key = Rows::kAlong ? tile.keys.line(row)[target] : tile.keys.line(target)[row];
      states.line(Op::kPeaks + Op::kSums - 1)[row] = tile.scored ? key : key * tile.inputs.line(0)[row];
    }
  }
}

template <class Rows, class T>
void fold(const Tile<T>& tile, Plane<T> states) {
  const bool is_brief = tile.places <= kMostBriefTerms * Rows::kStep;
  (is_brief ? fold_tile<Rows, true, T> : fold_tile<Rows, false, T>)(tile, states);
}

template <class T, class Fields>
SUMEXP_INLINE void store_fields(const Fields& fields, Plane<T> plane, int row) {
  scatter_fields<Vector<T>>(fields,
                            [&](int i, Vector<T> value) SUMEXP_INLINE_LAMBDA { store(value, plane.line(i) + row); });
}

template <class Op, class T>
void merge(const Tile<T>& tile, Plane<T> states, Plane<const T> others) {
  using State = ops::State<Op, Vector<T>>;
  for (int row = 0; row < tile.rows; row += kLanes<T>) {
    auto state = load_fields<State, false>(states, row);
    ops::merge(state, load_fields<State, false>(others, row),
               load_fields<ops::Scaling<Vector<T>>, false>(tile.inputs, row));
    store_fields(state, states, row);
  }
}

template <class Op, class T>
void finish(const Tile<T>& shared_tile, Plane<const T> states, Plane<T> finished) {
  using V = Vector<T>;
  const Tile<T> tile = shared_tile;
  const ops::Constants<V> constants = in_all_lanes(*tile.constants);
  for (int row = 0; row < tile.rows; row += kLanes<T>) {
    const auto state = load_fields<ops::State<Op, V>, false>(states, row);
    store_fields(Op::finish(state, load_fields<ops::RowInputs<V>, false>(tile.inputs, row), constants), finished, row);
  }
}

// The fast form is for plain tiles whose weights, if the operation needs them, were kept.
template <class Rows, bool kFast, class T>
void emit_tile(const Tile<T>& shared_tile, Plane<const T> states, Plane<const T> finished) {
  using V = Vector<T>;
  using Op = typename Rows::Op;
  const Tile<T> tile = shared_tile;
  const ops::Constants<V> constants = in_all_lanes(*tile.constants);
  Lookaheads ahead = tile.ahead;
  for (int row = 0; row < tile.rows; row += Rows::kRows) {
    const Rows strip(tile, row);
    const auto state = strip.template per_row<typename Rows::State>(states);
    const auto of_row = strip.template per_row<typename Op::template Row<V>>(finished);
    V shrinking(T{1});
    if (kKeepsWeights<Op> && tile.weight_peaks != nullptr) {
      ops::Place<V> old_peak{.key = strip.template per_row<V>(Plane<const T>{tile.weight_peaks, 0})};
      ops::weigh(old_peak, state, strip.scaling());
      shrinking = old_peak.weight[0];
    }
    const auto emit_vector = [&](int index, auto span) SUMEXP_INLINE_LAMBDA {
      ops::Place<V> place = strip.template read<kFast>(index, span);
      if (kKeepsWeights<Op> && (kFast || tile.weights)) {
        ops::weigh(place, state, strip.scaling());  // for the gap: its exponential is optimized away
        place.weight[0] = load(strip.at(tile.weights, index), span) * shrinking;
      } else {
        ops::weigh(place, state, strip.scaling());
        if (!tile.is_folded) ahead.advance<Rows::kAlong>();
      }
      const V value =
          !kFast && tile.keep ? ops::emit_or_hide<Op>(of_row, place, constants) : Op::emit(of_row, place, constants);
      strip.write(value, index, span);
    };
    for (int index = 0; index < strip.whole(); index += Rows::kStep) emit_vector(index, Whole{});
    strip.with_tail(emit_vector);
    ahead.end_strip<Rows::kAlong>();
    if (Rows::kAlong && strip.visible() < tile.places) {
      for_each_vector<T>(tile.places - strip.visible(), [&](int index, auto span) SUMEXP_INLINE_LAMBDA {
        strip.write(ops::constant<V>(Op::kHiddenValue), strip.visible() + index, span);
      });
    }
  }
}

template <class Rows, class T>
void emit(const Tile<T>& tile, Plane<const T> states, Plane<const T> finished) {
  const bool is_fast = !tile.keep && !tile.slope && (!kKeepsWeights<typename Rows::Op> || tile.weights);
  (is_fast ? emit_tile<Rows, true, T> : emit_tile<Rows, false, T>)(tile, states, finished);
}

template <class Rows>
Kernels<typename Rows::T> kernels_of() {
  using Op = typename Rows::Op;
  using T = typename Rows::T;
  static_assert(ops::State<Op, T>::kFields <= kMostStateFields);
  static_assert(kFieldsOf<typename Op::template Row<T>, T> <= kMostRowFields);
  Kernels<T> kernels{
      ops::State<Op, T>::kFields, kKeepsWeights<Op>, fold<Rows, T>, merge<Op, T>, finish<Op, T>, nullptr};
  if constexpr (Op::kEmits) kernels.emit = emit<Rows, T>;
  return kernels;
}

}  // namespace

template <class T>
Kernels<T> kernels_for(RowOp op, const Tiling& tiling) {
  return ops::visit(op, [&]<class Op>(Op) {
    if constexpr (std::derived_from<Op, ops::BackwardOp> && std::same_as<T, float> && kHasFloat16) {
      if (tiling.stored == DType::float16) return kernels_of<Strip<Op, T, true, Float16>>();
      if (tiling.stored == DType::bfloat16) return kernels_of<Strip<Op, T, true, BFloat16>>();
    }
    return tiling.along ? kernels_of<Strip<Op, T, true>>() : kernels_of<Strip<Op, T, false>>();
  });
}

template Kernels<float> kernels_for(RowOp, const Tiling&);
template Kernels<double> kernels_for(RowOp, const Tiling&);

}  // namespace sumexp::host::SUMEXP_TARGET
