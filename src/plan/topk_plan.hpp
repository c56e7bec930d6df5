#pragma once

#include "plan/row_plan.hpp"
#include "sumexp/softmax.hpp"

// Top-k takes two launches. The tile kernel leaves a state for each part of a row. Then a row's lanes find a floor
// that at least k places reach, collect the few places above it, and rank those. In a long row the parts' peaks give
// the floor, and only the parts that reach it are read again.
namespace sumexp::plan {

struct SelectionPlan {
  std::int64_t width = 0;
  Selection selection;
  int batch = 0;  // places selected at a time
  int parts = 0;
  FastDivisor part_places;
  bool floor_from_peaks = false;
  bool wide_keys = false;  // rank and index take 128 bits, not 64
  int rows_offset = 0;     // in shared memory
  int row_bytes = 0;
};

// A row's shared memory: these many keys, then a part's number for each lane and two counters.
constexpr int selection_keys(int lanes) { return 3 * lanes + 3; }

PlanHints topk_fold_hints(const RowProblem& problem, const Selection& selection, const PlanHints& hints);

struct TopkLaunch {
  TilePlan tiles;
  SelectionPlan selection;
};

TopkLaunch plan_selection(const RowProblem& problem, const Selection& selection, const RowPlan& fold, void* states,
                          const DeviceLimits& limits);

}  // namespace sumexp::plan
