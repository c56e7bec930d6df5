#pragma once

#include "binding/objects.hpp"

namespace sumexp::python {

// A file adds classes and functions to `sumexp._core` by defining a static object of this type.
struct Bindings {
  explicit Bindings(void (*define)(nb::module_& module)) noexcept;
};

}  // namespace sumexp::python
