#pragma once

#include "rows/plan/tile_plan.hpp"
#include "scores/row_inputs.hpp"

namespace sumexp::gpu {

template <class T, class Plan = plan::TilePlan>
struct TileArguments {
  ops::Constants<T> constants;
  bool caps;
  RowSettings settings;
  Plan plan;

  TileArguments(const RowProblem& problem, const Plan& plan)
      : constants(ops::constants_for<T>(problem)),
        caps(problem.settings.softcap != 0),
        settings(problem.settings),
        plan(plan) {}
};

template <class T>
using LaunchArguments = TileArguments<T, plan::LaunchPlan>;

}  // namespace sumexp::gpu
