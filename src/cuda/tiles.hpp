#pragma once

#include "cuda/runtime.hpp"
#include "plan/tile_plan.hpp"

namespace sumexp::gpu {

inline LaunchShape shape_of(const plan::TilePlan& tiles) {
  return {static_cast<unsigned>(tiles.blocks), tiles.map.threads, tiles.shared_bytes,
          tiles.parts == plan::Parts::cluster ? tiles.grid[plan::kAxis].divisor() : 1};
}

// Queues one of a problem's launches on the current device.
void launch_tiles(const RowProblem& problem, const plan::TilePlan& tiles, const plan::DeviceLimits& limits,
                  CUstream_st* stream);

}  // namespace sumexp::gpu
