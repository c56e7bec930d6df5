#pragma once

#include "ops/row_inputs.hpp"
#include "plan/tile_plan.hpp"

namespace sumexp::gpu {

template <class T>
struct TileArguments {
  ops::Constants<T> constants;
  RowSettings settings;
  plan::TilePlan plan;
};

}  // namespace sumexp::gpu
