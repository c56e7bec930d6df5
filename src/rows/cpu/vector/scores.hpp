#pragma once

#include "rows/cpu/vector/tile.hpp"

namespace sumexp::host::SUMEXP_TARGET {

// What turns a tile's loaded scores into keys, beyond their gain, and the scratch planes that receive the outcome.
template <class T>
struct Scoring {
  bool transforms = false;  // RowSettings::transforms_x
  Plane<const T> bias = {};
  Plane<const T> mask = {};
  Plane<const T> spans = {};  // each row's begin and end, if vectors run across rows and some row is cut short
  Lookahead ahead = {};       // over the bias or the mask

  T* gains = {};
  Plane<T> keys = {};
  Plane<T> first = {};  // if kFirst has scores too
  Plane<T> keep = {};   // if anything can hide a place
  Plane<T> slope = {};  // if the cap's slope is needed
};

// Applies the cap, gain, bias, mask and spans once for all passes, and points the tile at the outcome.
template <class T>
void apply_scores(Tile<T>& tile, const Scoring<T>& scoring, bool along);

}  // namespace sumexp::host::SUMEXP_TARGET
