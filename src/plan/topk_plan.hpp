#pragma once

#include <optional>

#include "plan/row_plan.hpp"
#include "sumexp/softmax.hpp"

// A row's lanes each offer their highest key, so the k-th highest offer is a floor that at least k places reach. They
// collect the few places that do, and rank those. A long row is folded in many parts by a launch of its own: then the
// parts' peaks give the floor, and only the parts that reach it are read again.
namespace sumexp::plan {

inline constexpr int kScanPack = 8;

struct SelectionPlan {
  std::int64_t width = 0;
  Selection selection;
  int batch = 0;  // places selected at a time
  int parts = 0;  // with a state in kStatesIn; none if the lanes fold the row themselves
  int part_places = 0;
  int team_bits = 0;   // of the lanes that read a piece of a part together, a pack each
  FastDivisor pieces;  // in a part
  bool floor_from_peaks = false;
  bool wide_keys = false;  // rank and index take 128 bits, not 64
  int rows_offset = 0;     // in shared memory
  int row_bytes = 0;
};

// A row's shared memory has this many keys, then a part's number for each lane, and two counters.
constexpr int selection_keys(int lanes) { return 3 * lanes + 3; }

// The launch that folds the row's parts, if it takes one.
std::optional<RowPlan> plan_topk_fold(const RowProblem& problem, const Selection& selection, const DeviceLimits& limits,
                                      const PlanHints& hints);

struct TopkLaunch {
  TilePlan tiles;
  SelectionPlan selection;
};

TopkLaunch plan_selection(const RowProblem& problem, const Selection& selection, const std::optional<RowPlan>& fold,
                          void* states, const DeviceLimits& limits);

}  // namespace sumexp::plan
