#include "runtime/cpu/quota.hpp"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>
#include <string>

namespace sumexp::host {
namespace {

namespace fs = std::filesystem;

constexpr double kNoLimit = std::numeric_limits<int>::max();

// Version 2 of control groups has one file, which says "max" for no limit. Version 1 has two, and says -1.
double limit_of(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::ceil(quota / period) : kNoLimit;
}

// Every group on the way down limits those in it. A container may see its own group at the mount point.
double least_limit(fs::path folder, const fs::path& group) {
  double least = limit_of(folder);
  for (const fs::path& name : group.relative_path()) least = std::min(least, limit_of(folder /= name));
  return least;
}

}  // namespace

std::optional<int> cpu_quota(const fs::path& root) {
  double least = kNoLimit;
  std::ifstream groups(root / "proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string group;
  while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') && std::getline(groups, group)) {
    if (controllers.empty()) least = std::min(least, least_limit(root / "sys/fs/cgroup", group));
    if (("," + controllers + ",").find(",cpu,") != std::string::npos)
      least = std::min(least, least_limit(root / "sys/fs/cgroup/cpu", group));
  }
  if (least >= kNoLimit) return {};
  return static_cast<int>(least);
}

}  // namespace sumexp::host
