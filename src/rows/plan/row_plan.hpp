#pragma once

#include <cstdint>
#include <string>

#include "rows/plan/geometry.hpp"
#include "rows/plan/launches.hpp"
#include "runtime/plan/device_limits.hpp"

namespace sumexp::plan {

// The launches that serve a row problem. Planning is pure: it reads no array and calls no driver.
class RowPlan {
 public:
  RowPlan(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints);

  [[nodiscard]] Launches launches() const;

  [[nodiscard]] std::string describe() const;

 private:
  [[nodiscard]] bool emits_from(std::int64_t states) const;
  [[nodiscard]] TilePlan partial_states(const RowOperand& states) const;
  void add_split(Launches& launches) const;

  RowProblem problem_;
  DeviceLimits limits_;
  Geometry geometry_;
  TilePlan tiles_;
};

}  // namespace sumexp::plan
