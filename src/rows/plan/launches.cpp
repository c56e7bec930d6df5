#include "rows/plan/launches.hpp"

#include <bit>

#include "rows/row_ops.hpp"

namespace sumexp::plan {
namespace {

// Until they are bound, states in scratch have addresses below zero, where no array lies.
void* placeholder(std::int64_t offset) { return std::bit_cast<void*>(~offset); }
std::int64_t offset_of(const void* data) { return ~std::bit_cast<std::int64_t>(data); }

}  // namespace

RowOperand Launches::take_states(const RowProblem& problem, std::int64_t count) {
  const RowOperand states = ops::dense_states(problem, placeholder(scratch_bytes_), count);
  scratch_bytes_ += count * problem.rows.product() * states.axis_stride * size_of(problem.accumulator);
  return states;
}

void Launches::add(const TilePlan& tiles) {
  steps_.push_back({tiles, offset_of(tiles.data[kStatesIn]), offset_of(tiles.data[kStatesOut])});
}

const TilePlan& Launches::bind(Step& step, const RowProblem& problem, std::byte* scratch) {
  TilePlan& tiles = step.tiles;
  for (int slot = 0; slot < kSlots; ++slot) tiles.data[slot] = static_cast<std::byte*>(problem.operands[slot].data);
  if (step.states_in >= 0) tiles.data[kStatesIn] = scratch + step.states_in;
  if (step.states_out >= 0) tiles.data[kStatesOut] = scratch + step.states_out;
  return tiles;
}

}  // namespace sumexp::plan
