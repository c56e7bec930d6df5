#pragma once

#include "rows/cpu/tiling.hpp"
#include "rows/cpu/vector/tile.hpp"

namespace sumexp::host::SUMEXP_TARGET {

inline constexpr int kMostStateFields = 8;
inline constexpr int kMostRowFields = 6;

template <class Op>
inline constexpr bool kKeepsWeights = Op::kEmitsWeight && Op::kPeaks == 1;

template <class T>
using FoldKernel = void (*)(const Tile<T>& tile, Plane<T> states);
template <class T>
using EmitKernel = void (*)(const Tile<T>& tile, Plane<const T> states, Plane<const T> finished);

// All the code that is compiled for each row operation. `states` hold an ops::State a row, and `finished` its Row.
// Each kernel works on a copy of its Tile, which stores cannot alias.
template <class T>
struct Kernels {
  int state_fields;
  int prior_fields;  // 0 without a Prior
  bool keeps_weights;
  void (*start)(const Tile<T>& tile, Plane<T> states);  // from the Prior's states, in place
  FoldKernel<T> fold;
  void (*merge)(const Tile<T>& tile, Plane<T> states, Plane<const T> others);
  void (*finish)(const Tile<T>& tile, Plane<const T> states, Plane<T> finished);
  EmitKernel<T> emit;
};

template <class T>
Kernels<T> kernels_for(RowOp op, const Tiling& tiling);
template <class T>
FoldKernel<T> fold_kernel_for(RowOp op, const Tiling& tiling);
template <class T>
EmitKernel<T> emit_kernel_for(RowOp op, const Tiling& tiling);

}  // namespace sumexp::host::SUMEXP_TARGET
