#pragma once

#include "rows/plan/tile_plan.hpp"
#include "scores/row_inputs.hpp"

namespace sumexp::gpu {

// What every kernel is told of a problem's settings.
template <class T>
struct SettingsArguments {
  explicit SettingsArguments(const RowProblem& problem)
      : constants(ops::constants_for<T>(problem)),
        transforms_x(problem.settings.transforms_x()),
        settings(problem.settings) {}

  ops::Constants<T> constants;
  bool transforms_x;
  RowSettings settings;
};

template <class T, class Plan = plan::TilePlan>
struct TileArguments : SettingsArguments<T> {
  TileArguments(const RowProblem& problem, const Plan& plan) : SettingsArguments<T>(problem), plan(plan) {}

  Plan plan;
};

template <class T>
using LaunchArguments = TileArguments<T, plan::LaunchPlan>;

}  // namespace sumexp::gpu
