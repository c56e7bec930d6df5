#pragma once

#include "rows/plan/tile_plan.hpp"
#include "scores/row_inputs.hpp"

// Where a block's tile and its rows lie. Tests replay this on the host.
namespace sumexp::plan {

// One operand's part of a tile.
struct Box {
  std::byte* global;  // the lowest byte of the first run
  int shared;         // where that byte is staged
  int origin;         // where the tile's first element is staged
  int run_bytes;
  int counts[2];
  bool is_at_end;  // of its operand, so that a whole packet might reach past that
};

struct Tile {
  int extents[kTileDims];
  int part;
  std::byte* origins[kSlots];
  Box boxes[kStagedSlots];
};

// The places of a tile's row that may be visible.
using ops::Range;

SUMEXP_INLINE int tile_extent(const LaunchPlan& plan, int dim, int index) {
  return index + 1 == plan.tile_counts[dim].divisor() ? plan.last_extents[dim] : plan.extents[dim];
}

// The place in the tiles' natural order of the tile that a launch takes as its `number`-th.
SUMEXP_INLINE int tile_position(const LaunchPlan& plan, int number) {
  const int position = plan.rereads ? plan.tiles - 1 - number : number;
  if (plan.sharers.divisor() == 1) return position;
  const auto [groups, member] = plan.together.divide(position);
  const auto [others, sharer] = plan.sharers.divide(groups);
  const auto [beyond, near] = plan.between.divide(others);
  return ((beyond * plan.sharers.divisor() + sharer) * plan.between.divisor() + near) * plan.together.divisor() +
         member;
}

// Fills in what concerns one slot. Slot 0 also fills in the rest.
SUMEXP_INLINE void locate(const TilePlan& plan, int number, int slot, Tile& tile) {
  int rest = tile_position(plan, number);
  std::int64_t offset = 0;
  const auto step = [&](int d) {
    const auto [quotient, index] = plan.tile_counts[d].divide(rest);
    rest = quotient;
    offset += index * plan.tile_stride(d, slot);
    return index;
  };
  int extents[kTileDims];
  for (int d = 0; d < kTileDims; ++d) {
    const int index = step(d);
    extents[d] = tile_extent(plan, d, index);
    if (slot == 0) tile.extents[d] = extents[d];
    if (slot == 0 && d == kAxis) tile.part = index;
  }
  SUMEXP_NO_UNROLL
  for (int d = kTileDims; d < plan.rank; ++d) step(d);
  // kQuery has no memory, so this is done on integers.
  std::byte* const origin = reinterpret_cast<std::byte*>(reinterpret_cast<std::intptr_t>(plan.data[slot]) + offset);
  tile.origins[slot] = origin;
  if (slot >= kStagedSlots) return;

  const Staging& staging = plan.staging[slot];
  Box box{origin, 0, 0, staging.element_bytes, {1, 1}, false};
  for (int d = 0; d < kTileDims; ++d) {
    if ((staging.run_dims >> d & 1) != 0) box.run_bytes *= extents[d];
    if (staging.loops[0].dim == d) box.counts[0] = extents[d];
    if (staging.loops[1].dim == d) box.counts[1] = extents[d];
  }
  const int below_origin = staging.reversed ? box.run_bytes - staging.element_bytes : 0;
  box.global -= below_origin;
  box.shared = staging.offset + static_cast<int>(reinterpret_cast<std::uintptr_t>(box.global) % kPacketBytes);
  box.origin = box.shared + below_origin;
  if (!staging.aligned && staging.method == CopyMethod::packets) {
    std::int64_t end = offset - below_origin + box.run_bytes;
    for (int i = 0; i < 2; ++i)
      end += staging.loops[i].global_stride > 0 ? (box.counts[i] - 1) * staging.loops[i].global_stride : 0;
    box.is_at_end = end + kPacketBytes > staging.reach;
  }
  tile.boxes[slot] = box;
}

// Where a row lies in its tile.
struct RowPosition {
  int inner;
  int outer;
  bool exists;  // if not, the position is the first row's
};

SUMEXP_INLINE RowPosition position_of(const LaunchPlan& plan, const int (&extents)[kTileDims], int row) {
  const auto [outer, inner] = plan.inner_rows.divide(row);
  const bool exists = inner < extents[kInner] && outer < extents[kOuter];
  return {exists ? inner : 0, exists ? outer : 0, exists};
}

// For the kernels that stage nothing, which have at most two row dimensions: a tile's part, and a row's position in the
// whole problem.
struct DirectRow {
  int part;
  int places;
  RowPosition position;
};

SUMEXP_INLINE DirectRow locate_directly(const LaunchPlan& plan, int number, int row) {
  const auto [rest, part] = plan.tile_counts[kAxis].divide(tile_position(plan, number));
  const auto [outer, inner] = plan.tile_counts[kInner].divide(rest);
  const int extents[kTileDims] = {tile_extent(plan, kAxis, part), tile_extent(plan, kInner, inner),
                                  tile_extent(plan, kOuter, outer)};
  const RowPosition own = position_of(plan, extents, row);
  return {part,
          extents[kAxis],
          {inner * plan.extents[kInner] + own.inner, outer * plan.extents[kOuter] + own.outer, own.exists}};
}

// How many of a row's states in kStatesIn fall to a tile with this extent along the axis.
SUMEXP_INLINE int states_to_merge(const LaunchPlan& plan, int extent) {
  return plan.parts == Parts::of_states ? extent : plan.states_in;
}

// How far from its box's origin a row is staged.
SUMEXP_INLINE int row_offset(const Staging& staging, const RowPosition& row) {
  return row.inner * staging.strides[kInner] + row.outer * staging.strides[kOuter];
}

}  // namespace sumexp::plan
