#pragma once

#include "rows/plan/tile_plan.hpp"
#include "runtime/plan/device_limits.hpp"

namespace sumexp::plan {

// In bytes. From here on, what a run costs besides its bytes no longer matters.
inline constexpr int kLongRun = 512;

inline constexpr int kBanks = 32;
inline constexpr int kBankBytes = 4;

// How an operand's box lies in a buffer of its own. A run spans at most `run_dims` dimensions, even where more are
// contiguous.
Staging lay_out_box(const TilePlan& plan, Slot slot, int run_dims, const DeviceLimits& limits);

// How many times as long the first warp's read of a box takes as one of single places without bank conflicts.
int bank_cost(const TilePlan& plan, const Staging& staging);

}  // namespace sumexp::plan
