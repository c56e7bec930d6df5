#pragma once

#include <cstdint>
#include <vector>

#include "rows/plan/tile_plan.hpp"

namespace sumexp::plan {

// A problem's launches, which serve any problem that differs from it only in where its arrays lie.
class Launches {
 public:
  // Reserves scratch memory for `count` states of each row, and returns an operand that stands for them.
  RowOperand take_states(const RowProblem& problem, std::int64_t count);
  void add(const TilePlan& tiles);

  [[nodiscard]] std::int64_t scratch_bytes() const { return scratch_bytes_; }

  // Calls `launch(tile_plan)` for each launch in turn, bound to the problem's arrays.
  template <class Launch>
  void for_each(const RowProblem& problem, void* scratch, Launch&& launch) {
    for (Step& step : steps_) launch(bind(step, problem, static_cast<std::byte*>(scratch)));
  }

 private:
  struct Step {
    TilePlan tiles;
    std::int64_t states_in;  // where they lie in scratch; negative if not there
    std::int64_t states_out;
  };

  static const TilePlan& bind(Step& step, const RowProblem& problem, std::byte* scratch);

  std::vector<Step> steps_;
  std::int64_t scratch_bytes_ = 0;
};

}  // namespace sumexp::plan
