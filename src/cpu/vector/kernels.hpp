#pragma once

#include "cpu/tiling.hpp"
#include "cpu/vector/tile.hpp"

namespace sumexp::host::SUMEXP_TARGET {

inline constexpr int kMostStateFields = 7;
inline constexpr int kMostRowFields = 5;

// All the code that is compiled for each row operation. `states` hold an ops::State a row, and `finished` its Row.
template <class T>
struct Kernels {
  int state_fields;
  bool keeps_weights;
  void (*fold)(const Tile<T>& tile, Plane<T> states);
  void (*merge)(const Tile<T>& tile, Plane<T> states, Plane<const T> others);
  void (*finish)(const Tile<T>& tile, Plane<const T> states, Plane<T> finished);
  void (*emit)(const Tile<T>& tile, Plane<const T> states, Plane<const T> finished);
};

template <class T>
Kernels<T> kernels_for(RowOp op, const Tiling& tiling);

}  // namespace sumexp::host::SUMEXP_TARGET
