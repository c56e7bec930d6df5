#pragma once

#include <cstdint>
#include <vector>

#include "rows/plan/launches.hpp"
#include "runtime/plan/device_limits.hpp"
#include "sumexp/context.hpp"

namespace sumexp::plan {

// The last few plans. Programs repeat their shapes, and planning takes a good part of a small call's
// time.
class RecentPlans {
 public:
  // The plan of an earlier problem that differs only in where its arrays lie, or null.
  Launches* find(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints);
  // Keeps the plan of the problem that `find` last missed.
  Launches& keep(Launches launches);

 private:
  static constexpr std::size_t kCapacity = 16;

  struct Key {
    std::vector<std::int64_t> layout;
    RowSettings settings;
    DeviceLimits limits{};
    PlanHints hints;

    bool operator==(const Key&) const = default;
  };

  struct Entry {
    Key key;
    Launches launches;
  };

  Key sought_;
  std::vector<Entry> entries_;
  std::size_t oldest_ = 0;
};

}  // namespace sumexp::plan
