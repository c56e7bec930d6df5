#include "runtime/cpu/targets.hpp"

#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>

#include "core/fail.hpp"
#include "sumexp/cpu.hpp"

namespace sumexp::host {
namespace {

constexpr std::array<std::string_view, 3> kNames{"portable", "avx2", "avx512"};

Target best_supported() {
  const std::int64_t supported = hwy::SupportedTargets();
  if ((supported & HWY_AVX3) != 0) return Target::avx512;
  return (supported & HWY_AVX2) != 0 ? Target::avx2 : Target::portable;
}

Target best_allowed() {
  const char* name = std::getenv("SUMEXP_CPU_TARGET");
  if (name == nullptr || *name == '\0') return Target::avx512;
  const auto* found = std::find(kNames.begin(), kNames.end(), name);
  if (found == kNames.end()) fail(ErrorKind::value, "SUMEXP_CPU_TARGET must be portable, avx2 or avx512, not ", name);
  return static_cast<Target>(found - kNames.begin());
}

}  // namespace

Target active_target() {
  static std::atomic<int> found = -1;  // without a lock, which a forked child could find taken
  if (found < 0) found = static_cast<int>(std::min(best_supported(), best_allowed()));
  return static_cast<Target>(found.load());
}

std::string_view name_of(Target target) { return kNames.at(static_cast<std::size_t>(target)); }

}  // namespace sumexp::host

std::string_view sumexp::cpu_instruction_set() { return host::name_of(host::active_target()); }
