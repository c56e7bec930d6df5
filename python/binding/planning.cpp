#include "binding/planning.hpp"

#include <nanobind/stl/string.h>

#include <utility>

#include "binding/module.hpp"

namespace sumexp::python {
namespace {

PlanHints hints;  // for all threads, so that they reach autograd's

struct DryRun {
  std::string explanation;
  Allocator* allocator;  // null for the call's own
};
thread_local DryRun* current_run = nullptr;

// Stands in for results and scratch that nothing will read or write, but for a 0-d result that NumPy unpacks.
class NoMemory : public Allocator {
 public:
  Tensor allocate(const Dims& shape, const Dims& strides, DType dtype, Device device) override {
    static std::uint64_t scalar = 0;
    return {{&scalar, dtype, shape, strides, device}, nullptr};
  }
};

// Calls made under it are checked and planned, but compute nothing.
std::string dry_run(const nb::callable& function, Allocator* allocator) {
  DryRun run{{}, allocator};
  const std::shared_ptr<DryRun> outer(std::exchange(current_run, &run),
                                      [](DryRun* previous) { current_run = previous; });
  function();
  return run.explanation;
}

void set_hints(int strategy, int threads, int lanes, int rows, int parts, bool portable, bool as_large) {
  hints = {static_cast<PlanHints::Strategy>(strategy), threads, lanes, rows, parts, 0, portable, as_large};
}

const Definitions kPlanning([](nb::module_& module) {
  module.def("explain", [](const nb::callable& function) { return dry_run(function, nullptr); });
  // For calls on NumPy arrays, of any size.
  module.def("check", [](const nb::callable& function) {
    NoMemory allocator;
    dry_run(function, &allocator);
  });
  module.def("set_hints", set_hints);
});

}  // namespace

void apply_planning(Context& context) {
  context.hints = hints;
  if (current_run == nullptr) return;
  context.explanation = &current_run->explanation;
  if (current_run->allocator != nullptr) context.allocator = current_run->allocator;
}

}  // namespace sumexp::python
