#include "plan/row_plan.hpp"

#include <array>
#include <sstream>

#include "ops/row_ops.hpp"
#include "plan/chooser.hpp"
#include "plan/tiles.hpp"

namespace sumexp::plan {
namespace {

void remove_places(RowProblem& problem) {
  for (int slot = 0; slot < kPlaceSlots; ++slot) problem.operands[slot] = {};
}

void remove_results(RowProblem& problem) { problem.operands[kResult] = problem.operands[kSecondResult] = {}; }

}  // namespace

RowPlan::RowPlan(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints)
    : problem_(problem), limits_(limits) {
  // The geometry's estimate of a tile leaves out padding, and buffers that turn out not to be shared.
  for (int shrink = 0; shrink == 0 || tiles_.shared_bytes > limits.shared_bytes_per_block; ++shrink) {
    geometry_ = choose_geometry(problem, limits, hints, shrink);
    const Parts parts = geometry_.strategy == Strategy::cluster ? Parts::cluster : Parts::independent;
    tiles_ = plan_tiles(problem, geometry_, parts, limits);
  }
  if (!geometry_.columns || (problem[kOut] && geometry_.parts == 1)) look_ahead(tiles_, problem, limits);
}

// Every block of the emitting launch merges all of its rows' states, which must stay a small part of its work.
bool RowPlan::emits_from(std::int64_t states) const {
  return problem_[kOut] && states <= std::int64_t{4} * geometry_.map.lanes();
}

bool RowPlan::is_single_launch() const {
  return problem_[kStatesIn] ? emits_from(problem_.states_in) : geometry_.strategy != Strategy::split;
}

std::int64_t RowPlan::first_state_count() const { return problem_[kStatesIn] ? problem_.states_in : geometry_.parts; }

std::int64_t RowPlan::scratch_values() const {
  if (is_single_launch()) return 0;
  std::int64_t count = first_state_count();
  std::int64_t states = problem_[kStatesIn] ? 0 : count;
  while (count > 1 && !emits_from(count)) {
    count = merge_geometry(problem_, count).parts;
    if (count > 1 || problem_[kOut]) states += count;
  }
  return states * problem_.rows.product() * ops::state_fields(problem_.op);
}

RowOperand RowPlan::states_at(void* scratch, std::int64_t count) const {
  RowOperand states{{scratch, problem_.accumulator}, ops::state_fields(problem_.op), problem_.rows};
  std::int64_t stride = count * states.axis_stride;
  for (int d = 0; d < problem_.rows.size(); stride *= problem_.rows[d++]) states.strides[d] = stride;
  return states;
}

TilePlan RowPlan::partial_states(void* states) const {
  RowProblem folding = problem_;
  folding.operands[kOut] = {};
  remove_results(folding);
  folding.operands[kStatesOut] = states_at(states, geometry_.parts);
  TilePlan tiles = plan_tiles(folding, geometry_, Parts::independent, limits_);
  if (!geometry_.columns && !problem_[kOut]) look_ahead(tiles, problem_, limits_);
  return tiles;
}

// Folds each part, merges the states in as many rounds as it takes, and emits or finishes from them.
std::vector<TilePlan> RowPlan::split_launches(void* scratch) const {
  std::vector<TilePlan> launches;
  launches.reserve(3);
  const auto take_states = [&](std::int64_t count) {
    const RowOperand states = states_at(scratch, count);
    const std::int64_t values = count * problem_.rows.product() * states.axis_stride;
    scratch = static_cast<std::byte*>(scratch) + values * size_of(problem_.accumulator);
    return states;
  };

  RowProblem rest = problem_;
  rest.states_in = first_state_count();
  if (!problem_[kStatesIn]) {
    launches.push_back(partial_states(scratch));
    rest.operands[kStatesIn] = take_states(rest.states_in);
  }
  while (!emits_from(rest.states_in)) {
    const Geometry geometry = merge_geometry(rest, rest.states_in);
    const bool is_last = geometry.parts == 1 && !problem_[kOut];
    RowProblem merging = rest;
    merging.width = rest.states_in;
    remove_places(merging);
    if (!is_last) {
      remove_results(merging);
      rest.operands[kStatesIn] = merging.operands[kStatesOut] = take_states(geometry.parts);
      rest.states_in = geometry.parts;
    }
    launches.push_back(plan_grid(merging, geometry, Parts::of_states));
    if (is_last) return launches;
  }
  launches.push_back(plan_tiles(rest, geometry_, Parts::independent, limits_));
  launches.back().rereads = !problem_[kStatesIn];
  return launches;
}

std::string RowPlan::describe() const {
  static constexpr std::array kStrategies = {"", "block", "cluster", "split"};
  static constexpr std::array kMethods = {"", "elements", "chunks", "bulk", "direct"};
  static constexpr std::array kKernels = {"lanes", "narrow", "direct"};
  static constexpr std::array kRoles = {"scores", "first", "second", "bias", "mask", "out"};
  std::ostringstream text;
  text << "cuda: " << kStrategies.at(static_cast<int>(geometry_.strategy)) << " strategy, "
       << kKernels.at(static_cast<int>(geometry_.kernel)) << " kernel, over " << problem_.rows.product()
       << (geometry_.columns ? " columns of " : " rows of ") << problem_.width << '\n'
       << "  tile: " << tiles_.rows << " x " << tiles_.extents[kAxis] << " places, " << geometry_.parts << " a row; "
       << tiles_.blocks << " blocks of " << tiles_.map.threads << " threads, " << tiles_.map.lanes()
       << (tiles_.folds_groups ? " a row, in groups; " : " a row; ") << tiles_.shared_bytes
       << " bytes of shared memory\n  copies:";
  for (int slot = 0; slot < kPlaceSlots; ++slot) {
    const Staging& staging = tiles_.staging[slot];
    if (staging.method == CopyMethod::none) continue;
    text << ' ' << kRoles.at(slot) << '=' << kMethods.at(static_cast<int>(staging.method))
         << (staging.clip != Clip::none ? "(skips hidden spans)" : "");
  }
  text << "\n  scratch: " << scratch_values() * size_of(problem_.accumulator) << " bytes\n";
  return text.str();
}

}  // namespace sumexp::plan
