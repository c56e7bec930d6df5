#include "runtime/plan/compatibility.hpp"

#include <sstream>

namespace sumexp::plan {
namespace {

std::string too_old(int driver_version, int needed_version) {
  const auto text = [](int version) {
    return "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
  };
  return "the NVIDIA driver is too old: it supports " + text(driver_version) + ", and this build needs " +
         text(needed_version);
}

}  // namespace

// Machine code runs on any driver of its toolkit's major version.
std::optional<std::string> driver_obstacle(int driver_version, int toolkit_version) {
  const int needed_version = toolkit_version / 1000 * 1000;
  if (driver_version >= needed_version) return {};
  return too_old(driver_version, needed_version);
}

std::optional<std::string> code_obstacle(int capability, const std::string& architectures, int driver_version,
                                         int toolkit_version) {
  bool has_ptx = false;
  std::istringstream names(architectures);
  for (std::string name; names >> name;) {
    std::size_t digits = 0;
    const int built = std::stoi(name, &digits);
    // As in 90a, for that chip alone, and 100f, for its family.
    const char suffix = name[digits];
    const bool is_in_family = capability / 10 == built / 10;
    if (capability < built || (suffix == 'a' && capability != built) || (suffix == 'f' && !is_in_family)) continue;
    if (is_in_family && !name.ends_with("-virtual")) return {};
    has_ptx = has_ptx || !name.ends_with("-real");
  }
  const std::string chip = "sm_" + std::to_string(capability);
  if (!has_ptx) return "this build has no code for " + chip + ": it was built with CUDAARCHS of " + architectures;
  // The driver compiles PTX, so it must know the toolkit's version of that.
  if (driver_version >= toolkit_version) return {};
  return too_old(driver_version, toolkit_version) + " to compile its PTX for " + chip;
}

}  // namespace sumexp::plan
