#pragma once

#include "ops/row_inputs.hpp"
#include "plan/tile_plan.hpp"

namespace sumexp::gpu {

template <class T>
struct TileArguments {
  ops::Constants<T> constants;
  bool caps;
  RowSettings settings;
  plan::TilePlan plan;

  TileArguments(const RowProblem& problem, const plan::TilePlan& plan)
      : constants(ops::constants_for<T>(problem)),
        caps(problem.settings.softcap != 0),
        settings(problem.settings),
        plan(plan) {}
};

}  // namespace sumexp::gpu
