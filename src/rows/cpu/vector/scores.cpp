#include "rows/cpu/vector/scores.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

// Returns whether it hid any place.
template <class T, bool kAlong, bool kCapped>
bool score_lines(const Tile<T> tile, const Scoring<T> scoring) {
  using V = Vector<T>;
  const ops::Constants<V> constants = in_all_lanes(*tile.constants);
  Lookahead ahead = scoring.ahead;
  V kept(T{1});
  for (int line = 0; line < (kAlong ? tile.rows : tile.places); ++line) {
    auto scaling = load_fields<ops::Scaling<V>, true>(tile.inputs, kAlong ? line : 0);
    for_each_vector<T>(kAlong ? tile.visible[line] : tile.rows, [&](int index, auto span) SUMEXP_INLINE_LAMBDA {
      if constexpr (!kAlong) scaling.gain = load_fields<ops::Scaling<V>, false>(tile.inputs, index).gain;
      ops::Place<V> place;
      if (tile.keys) place.key = load(tile.keys.line(line) + index, span);
      if constexpr (kCapped) {
        ops::cap(place, constants);
        if (scoring.slope) store(place.cap_slope, scoring.slope.line(line) + index);
      }
      if (scoring.bias) {
        ops::score_with_bias(place, scaling, load(scoring.bias.line(line) + index, span));
      } else {
        ops::score<ops::RowOpDefaults>(place, scaling);
      }
      if (scoring.mask) ops::hide(place, load(scoring.mask.line(line) + index, span) == V(T{0}));
      if (!kAlong && scoring.lengths) ops::hide(place, load(scoring.lengths + index) <= V(static_cast<T>(line)));
      if (scoring.keys) store(place.key, scoring.keys.line(line) + index);
      const V keep = select(place.hidden, V(T{0}), V(T{1}));
      if (scoring.keep) store(keep, scoring.keep.line(line) + index);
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
  const auto score = along ? (scoring.capped ? score_lines<T, true, true> : score_lines<T, true, false>)
                           : (scoring.capped ? score_lines<T, false, true> : score_lines<T, false, false>);
  const bool hides = score(tile, scoring);
  tile.keys = scoring.keys;
  tile.keep = hides ? scoring.keep : Plane<T>{};
  tile.slope = scoring.slope;
  for (int row = 0; row < tile.rows; row += kLanes<T>) store(Vector<T>(T{1}), scoring.gains + row);
  tile.gains = scoring.gains;
}

template void apply_scores(Tile<float>&, const Scoring<float>&, bool);
template void apply_scores(Tile<double>&, const Scoring<double>&, bool);

}  // namespace sumexp::host::SUMEXP_TARGET
