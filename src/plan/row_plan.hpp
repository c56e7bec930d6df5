#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plan/device_limits.hpp"
#include "plan/geometry.hpp"

namespace sumexp::plan {

// The launches that serve a row problem. Planning is pure: it reads no array and calls no driver.
class RowPlan {
 public:
  RowPlan(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints);

  [[nodiscard]] const Geometry& geometry() const { return geometry_; }
  [[nodiscard]] bool is_single_launch() const;
  // How many values of the accumulator's dtype the launches need for partial states.
  [[nodiscard]] std::int64_t scratch_values() const;

  // Calls `launch(tile_plan)` for each launch in turn.
  template <class Launch>
  void for_each_launch(void* scratch, Launch&& launch) const {
    if (is_single_launch()) return launch(tiles_);
    for (const TilePlan& tiles : split_launches(scratch)) launch(tiles);
  }

  // One launch that leaves the state of each part at `states`, part by part within a row and row by row.
  [[nodiscard]] TilePlan partial_states(void* states) const;
  [[nodiscard]] RowOperand states_at(void* scratch, std::int64_t count) const;

  [[nodiscard]] std::string describe() const;

 private:
  [[nodiscard]] std::int64_t first_state_count() const;
  [[nodiscard]] bool emits_from(std::int64_t states) const;
  [[nodiscard]] std::vector<TilePlan> split_launches(void* scratch) const;

  const RowProblem& problem_;
  DeviceLimits limits_;
  Geometry geometry_;
  TilePlan tiles_;
};

}  // namespace sumexp::plan
