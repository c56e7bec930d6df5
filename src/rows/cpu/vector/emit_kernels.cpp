#include "rows/cpu/vector/batch.hpp"
#include "rows/cpu/vector/kernels.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

// What restates a strip's kept weights under its rows' peaks.
template <class Rows, class T>
SUMEXP_INLINE Vector<T> shrinking_of(const Rows& strip, const Tile<T>& tile, const typename Rows::State& state) {
  if (tile.weight_peaks == nullptr) return Vector<T>(T{1});
  ops::Place<Vector<T>> old_peak{.key = strip.template per_row<Vector<T>>(Plane<const T>{tile.weight_peaks, 0})};
  ops::weigh(old_peak, state, strip.scaling());
  return old_peak.weight[0];
}

template <bool kPlain, bool kHasWeights, class Rows, int kStrips, class Span, class T>
SUMEXP_INLINE void emit_band(const Band<Rows, kStrips, Span>& band, const Tile<T>& tile, Plane<const T> states,
                             Plane<const T> finished, Lookaheads& ahead) {
  using V = Vector<T>;
  using Op = typename Rows::Op;
  const ops::Constants<V> constants = in_all_lanes(*tile.constants);
  const auto peaks = band.template per_strip<typename Rows::State>(states);
  const auto rows = band.template per_strip<typename Op::template Row<V>>(finished);
  const auto shrinking =
      array_of<kStrips>([&](int i) SUMEXP_INLINE_LAMBDA { return shrinking_of(band[i], tile, peaks[i]); });
  const auto emit_batch = [&](auto depth, int first, auto span) SUMEXP_INLINE_LAMBDA {
    constexpr int kVectors = kStrips * depth;
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      const int strip = i / depth;
      const int index = first + i % depth * Rows::kStep;
      ops::Place<V> place = band[strip].template read_weighed<kPlain>(index, span, peaks[strip]);
      // The exponential is then optimized away.
      if constexpr (kHasWeights) place.weight[0] = load(band[strip].at(tile.weights, index), span) * shrinking[strip];
      const V value =
          kPlain ? Op::emit(rows[strip], place, constants) : ops::emit_or_hide<Op>(rows[strip], place, constants);
      band[strip].write(value, index, span);
    }
    ahead.advance<Rows::kAlong, kVectors>();
  };
  if constexpr (kPlain) {
    for_each_batch(band, emit_batch);
  } else {
    for_each_single(band, 0, emit_batch);
  }
  const auto fill = [&](int first, int count) SUMEXP_INLINE_LAMBDA {
    for_each_vector<T>(count, [&](int index, auto span) SUMEXP_INLINE_LAMBDA {
      band[0].write(ops::constant<V>(Op::kHiddenValue), first + index, span);
    });
  };
  if (Rows::kAlong && band[0].visible() < tile.places) {
    if (band[0].begin() > 0) [[unlikely]]
      fill(-band[0].begin(), band[0].begin());
    fill(band[0].visible(), tile.places - band[0].begin() - band[0].visible());
  }
  ahead.end_strip<Rows::kAlong>();
}

// A plain tile has neither `keep` nor `slope`. Only those are worth the code for batches.
template <class Rows, bool kPlain, bool kHasWeights, class T>
void emit_tile(const Tile<T>& shared_tile, Plane<const T> states, Plane<const T> finished) {
  const Tile<T> tile = shared_tile;
  Lookaheads ahead = tile.emit_ahead;
  for_each_band<Rows, kPlain>(tile, [&](const auto& band) SUMEXP_INLINE_LAMBDA {
    emit_band<kPlain, kHasWeights>(band, tile, states, finished, ahead);
  });
}

template <class Rows, class T>
void emit(const Tile<T>& tile, Plane<const T> states, Plane<const T> finished) {
  const auto emit_with = [&]<bool kHasWeights>() {
    const bool is_plain = !tile.keep && !tile.slope;
    (is_plain ? emit_tile<Rows, true, kHasWeights, T> : emit_tile<Rows, false, kHasWeights, T>)(tile, states, finished);
  };
  if (tile.weights) return emit_with.template operator()<kKeepsWeights<typename Rows::Op>>();
  emit_with.template operator()<false>();
}

}  // namespace

template <class T>
EmitKernel<T> emit_kernel_for(RowOp op, const Tiling& tiling) {
  return visit_strip<T>(op, tiling, []<class Rows>() -> EmitKernel<T> {
    if constexpr (Rows::Op::kEmits) return emit<Rows, T>;
    return nullptr;
  });
}

template EmitKernel<float> emit_kernel_for(RowOp, const Tiling&);
template EmitKernel<double> emit_kernel_for(RowOp, const Tiling&);

}  // namespace sumexp::host::SUMEXP_TARGET
