#include "rows/cpu/vector/scores.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

// Returns whether it hid any place. `kOnly` is kBias or kMask where that alone applies to keys, which spares the loop
// its branches.
template <class T, bool kAlong, bool kTransforms, int kPeaks, Slot kOnly = kScores>
bool score_lines(const Tile<T> tile, const Scoring<T> scoring) {
  using V = Vector<T>;
  const ops::Constants<V> constants = in_all_lanes(*tile.constants);
  Lookahead ahead = scoring.ahead;
  constexpr bool kIsKnown = kOnly != kScores;
  const ops::ScoreSteps steps{kTransforms, kIsKnown ? kOnly == kBias : bool(scoring.bias),
                              kIsKnown ? kOnly == kMask : bool(scoring.mask)};
  V kept(T{1});
  for (int line = 0; line < (kAlong ? tile.rows : tile.places); ++line) {
    auto scaling = load_fields<ops::Scaling<V>, true>(tile.inputs, kAlong ? line : 0);
    const ops::Range range = kAlong ? tile.visible[line] : ops::Range{0, tile.rows};
    for_each_vector<T>(range.end - range.begin, [&](int offset, auto span) SUMEXP_INLINE_LAMBDA {
      const int index = range.begin + offset;
      const auto get = [&](Plane<const T> plane) SUMEXP_INLINE_LAMBDA { return load(plane.line(line) + index, span); };
      const auto put = [&](V value, Plane<T> plane) SUMEXP_INLINE_LAMBDA {
        if (kIsKnown || plane) store(value, plane.line(line) + index, span);
      };
      if constexpr (!kAlong) scaling.gain = load_fields<ops::Scaling<V>, false>(tile.inputs, index).gain;
      ops::Place<V> places[1];
      ops::Place<V>& place = places[0];
      if (kIsKnown || tile.keys) place.key = get(tile.keys);
      if constexpr (kPeaks == 2) place.first = get(tile.first);
      ops::score<kPeaks>(places, steps, scaling, constants, [&](auto slot, auto take) SUMEXP_INLINE_LAMBDA {
        if constexpr (slot == kBias) take(place, get(scoring.bias));
        if constexpr (slot == kMask) take(place, get(scoring.mask) == V(T{0}));
      });
      if (!kAlong && scoring.spans) {
        const V here(static_cast<T>(line));
        ops::hide<kPeaks>(place,
                          here < load(scoring.spans.line(0) + index) || load(scoring.spans.line(1) + index) <= here);
      }
      const V keep = select(place.hidden, V(T{0}), V(T{1}));
      put(place.key, scoring.keys);
      put(keep, scoring.keep);
      if constexpr (kPeaks == 2) put(place.first, scoring.first);
      if constexpr (kTransforms) put(place.cap_slope, scoring.slope);
      kept = min(kept, keep);
      ahead.advance<kAlong, 1>();
    });
    if (kAlong) ahead.start_next_run();
  }
  return lane_bits(kept == V(T{0})) != 0;
}

}  // namespace

template <class T>
void apply_scores(Tile<T>& tile, const Scoring<T>& scoring, bool along) {
  const auto score_with = [&]<int kPeaks>() {
    return along ? (scoring.transforms ? score_lines<T, true, true, kPeaks> : score_lines<T, true, false, kPeaks>)
                 : (scoring.transforms ? score_lines<T, false, true, kPeaks> : score_lines<T, false, false, kPeaks>);
  };
  auto score = scoring.first ? score_with.template operator()<2>() : score_with.template operator()<1>();
  if (along && tile.keys && !scoring.first && !scoring.transforms && bool(scoring.bias) != bool(scoring.mask)) {
    score = scoring.bias ? score_lines<T, true, false, 1, kBias> : score_lines<T, true, false, 1, kMask>;
  }
  const bool hides = score(tile, scoring);
  tile.keys = scoring.keys;
  if (scoring.first) tile.first = scoring.first;
  tile.keep = hides ? scoring.keep : Plane<T>{};
  tile.slope = scoring.slope;
  for (int row = 0; row < tile.rows; row += kLanes<T>) store(Vector<T>(T{1}), scoring.gains + row);
  tile.gains = scoring.gains;
}

template void apply_scores(Tile<float>&, const Scoring<float>&, bool);
template void apply_scores(Tile<double>&, const Scoring<double>&, bool);

}  // namespace sumexp::host::SUMEXP_TARGET
