#include "rows/plan/row_plan.hpp"

#include <array>
#include <sstream>

#include "rows/plan/chooser.hpp"
#include "rows/plan/pacing.hpp"
#include "rows/plan/tile_shape.hpp"
#include "rows/plan/tiles.hpp"
#include "rows/row_ops.hpp"

namespace sumexp::plan {
namespace {

void remove_places(RowProblem& problem) {
  for (int slot = 0; slot < kPlaceSlots; ++slot) problem.operands[slot] = {};
}

void remove_results(RowProblem& problem) { problem.operands[kResult] = problem.operands[kSecondResult] = {}; }

}  // namespace

RowPlan::RowPlan(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints)
    : problem_(with_rows_for_tiles(problem)), limits_(limits) {
  // The geometry's estimate of a tile leaves out padding, and buffers that turn out not to be shared.
  for (int shrink = 0;; ++shrink) {
    geometry_ = choose_geometry(problem_, limits, hints, shrink);
    const Parts parts = geometry_.strategy == Strategy::cluster ? Parts::cluster : Parts::independent;
    tiles_ = plan_tiles(problem_, geometry_, parts, limits);
    if (tiles_.shared_bytes <= limits.shared_bytes_per_block) break;
  }
  if (tiles_.kernel == KernelKind::looping) {
    limit_blocks(tiles_, problem_, limits, hints);
  } else if (problem_[kOut] && (!geometry_.columns || geometry_.parts == 1)) {
    look_ahead(tiles_, problem_, limits);
  }
}

// Every block of the emitting launch merges all of its rows' states, which must stay a small part of its work.
bool RowPlan::emits_from(std::int64_t states) const {
  return problem_[kOut] && states <= std::int64_t{4} * geometry_.map.lanes();
}

Launches RowPlan::launches() const {
  Launches launches;
  const bool is_single = problem_[kStatesIn] ? emits_from(problem_.states_in) : geometry_.strategy != Strategy::split;
  is_single ? launches.add(tiles_) : add_split(launches);
  return launches;
}

TilePlan RowPlan::partial_states(const RowOperand& states) const {
  RowProblem folding = problem_;
  folding.operands[kOut] = {};
  remove_results(folding);
  folding.operands[kStatesOut] = states;
  return plan_tiles(folding, geometry_, Parts::independent, limits_);
}

// Folds each part, merges the states in as many rounds as it takes, and emits or finishes from them.
void RowPlan::add_split(Launches& launches) const {
  RowProblem rest = problem_;
  if (!problem_[kStatesIn]) {
    rest.states_in = geometry_.parts;
    rest.operands[kStatesIn] = launches.take_states(problem_, rest.states_in);
    launches.add(partial_states(rest[kStatesIn]));
  }
  while (!emits_from(rest.states_in)) {
    const Geometry geometry = merge_geometry(rest, rest.states_in);
    const bool is_last = geometry.parts == 1 && !problem_[kOut];
    RowProblem merging = rest;
    merging.width = rest.states_in;
    remove_places(merging);
    if (!is_last) {
      remove_results(merging);
      rest.operands[kStatesIn] = merging.operands[kStatesOut] = launches.take_states(problem_, geometry.parts);
      rest.states_in = geometry.parts;
    }
    launches.add(plan_launch(merging, geometry, Parts::of_states));
    if (is_last) return;
  }
  TilePlan emitting = plan_tiles(rest, geometry_, Parts::independent, limits_);
  emitting.rereads = !problem_[kStatesIn];
  launches.add(emitting);
}

std::string RowPlan::describe() const {
  static constexpr std::array kStrategies = {"", "block", "cluster", "split"};
  static constexpr std::array kMethods = {"", "elements", "packets", "bulk", "direct"};
  static constexpr std::array kKernels = {"lanes", "looping", "narrow", "direct", "stream"};
  static constexpr std::array kRoles = {"scores", "first", "second", "bias", "mask", "out"};
  std::ostringstream text;
  text << "cuda: " << kStrategies.at(static_cast<int>(geometry_.strategy)) << " strategy, "
       << kKernels.at(static_cast<int>(geometry_.kernel)) << " kernel, over " << problem_.rows.product()
       << (geometry_.columns ? " columns of " : " rows of ") << problem_.width << '\n'
       << "  tile: " << tiles_.rows << " x " << tiles_.extents[kAxis] << " places, " << geometry_.parts << " a row; "
       << tiles_.blocks << " blocks of " << tiles_.map.threads << " threads, " << tiles_.map.lanes()
       << (tiles_.groups.folds ? " a row, in groups; " : " a row; ") << tiles_.shared_bytes
       << " bytes of shared memory\n  copies:";
  for (int slot = 0; slot < kPlaceSlots; ++slot) {
    const Staging& staging = tiles_.staging[slot];
    if (staging.method == CopyMethod::none) continue;
    text << ' ' << kRoles.at(slot) << '=' << kMethods.at(static_cast<int>(staging.method))
         << (staging.clip != Clip::none ? "(skips hidden spans)" : "");
  }
  text << "\n  scratch: " << launches().scratch_bytes() << " bytes\n";
  return text.str();
}

}  // namespace sumexp::plan
