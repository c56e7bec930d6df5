#pragma once

#include <bit>
#include <cstdint>

#include "rows/plan/tile_plan.hpp"
#include "rows/problem.hpp"
#include "sumexp/context.hpp"

namespace sumexp::plan {

using Strategy = PlanHints::Strategy;

inline constexpr int kUsualThreads = 128;

// The shape of a problem's tiles, and how a block's threads share one.
struct Geometry {
  Strategy strategy = Strategy::block;
  KernelKind kernel = KernelKind::lanes;
  bool columns = false;  // neighbouring threads take neighbouring rows, because those are adjacent in memory
  ThreadMap map;
  int extents[kTileDims] = {1, 1, 1};
  std::int64_t parts = 1;

  // Sets the thread map, and the tile's rows to at most `rows`. `lanes` is a power of two.
  void arrange(const RowProblem& problem, std::int64_t teams, std::int64_t lanes, std::int64_t rows);
};

// For a launch that only merges `count` states a row. It leaves one for each part.
Geometry merge_geometry(const RowProblem& problem, std::int64_t count);

// The least power of two from `value` up.
inline std::int64_t power_above(std::int64_t value) {
  return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(value < 1 ? 1 : value));
}

// The greatest one up to `value`, or 1.
inline std::int64_t power_below(std::int64_t value) { return power_above(value / 2 + 1); }

// The slot of RowProblem::lead.
inline Slot lead_slot(const RowProblem& problem) { return problem[kScores] ? kScores : kFirst; }

// The size of a dimension in the whole problem: the axis, then the row dimensions.
inline std::int64_t extent_of(const RowProblem& problem, int dim) {
  return dim == kAxis ? problem.width : dim <= problem.rows.size() ? problem.rows[dim - 1] : 1;
}

// An operand's stride in bytes along a dimension.
inline std::int64_t byte_stride(const RowProblem& problem, int slot, int dim) {
  const RowOperand& operand = problem.operands[slot];
  return (dim == kAxis ? operand.axis_stride : operand.strides[dim - 1]) *
         (slot == kQuery ? 1 : size_of(operand.dtype));
}

// Whether kOut can be emitted over the staged copy of `input`: their elements and their alignment always agree.
bool can_share_buffer(const RowProblem& problem, Slot input);

// Whether the direct kernel can address the problem's rows.
bool has_few_row_dimensions(const RowProblem& problem);

}  // namespace sumexp::plan
