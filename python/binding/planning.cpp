#include "binding/planning.hpp"

#include <nanobind/stl/string.h>

#include <utility>

#include "binding/module.hpp"

namespace sumexp::python {
namespace {

PlanHints hints;  // for all threads, so that they reach autograd's

thread_local std::string* current_explanation = nullptr;

// Calls made under it are checked and planned, but compute nothing.
std::string explain(const nb::callable& function) {
  std::string explanation;
  const std::shared_ptr<std::string> outer(std::exchange(current_explanation, &explanation),
                                           [](std::string* previous) { current_explanation = previous; });
  function();
  return explanation;
}

void set_hints(int strategy, int threads, int lanes, int rows, int parts, bool portable, bool as_large) {
  hints = {static_cast<PlanHints::Strategy>(strategy), threads, lanes, rows, parts, 0, portable, as_large};
}

const Bindings kPlanning([](nb::module_& module) {
  module.def("explain", explain);
  module.def("set_hints", set_hints);
});

}  // namespace

void apply_planning(Context& context) {
  context.hints = hints;
  context.explanation = current_explanation;
}

}  // namespace sumexp::python
