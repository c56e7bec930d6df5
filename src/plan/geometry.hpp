#pragma once

#include <bit>
#include <cstdint>

#include "core/row_problem.hpp"
#include "plan/device_limits.hpp"
#include "plan/tile_plan.hpp"
#include "sumexp/context.hpp"

namespace sumexp::plan {

using Strategy = PlanHints::Strategy;

// The least power of two from `value` up.
inline std::int64_t power_above(std::int64_t value) {
  return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(value < 1 ? 1 : value));
}

// The shape of a problem's tiles, and how a block's threads share one.
struct Geometry {
  Strategy strategy = Strategy::block;
  Kernel kernel = Kernel::lanes;
  bool columns = false;  // neighbouring threads take neighbouring rows, because those are adjacent in memory
  ThreadMap map;
  int extents[kTileDims] = {1, 1, 1};
  std::int64_t parts = 1;
};

// `shrink` halves the memory that a tile may take so many times.
Geometry choose_geometry(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints, int shrink);

// For a launch that only merges `count` states a row. It leaves one for each part.
Geometry merge_geometry(const RowProblem& problem, std::int64_t count);

// Whole rows of `lanes` threads each, for a launch that reads its places straight from global memory.
Geometry whole_row_geometry(const RowProblem& problem, std::int64_t lanes);

// The size of a TileDim in the whole problem.
std::int64_t extent_of(const RowProblem& problem, int dim);

// An operand's stride in bytes along a grid dimension: the axis, then the row dimensions.
std::int64_t byte_stride(const RowProblem& problem, int slot, int dim);

// Whether `out` can be emitted over the staged copy of `input`: their elements and their alignment always agree.
bool can_share_buffer(const RowProblem& problem, Slot input);

}  // namespace sumexp::plan
