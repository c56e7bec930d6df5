#pragma once

#include "binding/objects.hpp"

namespace sumexp::python {

// A file adds classes and functions to `sumexp._core` by defining a static object of this type.
struct Definitions {
  explicit Definitions(void (*define)(nb::module_& module)) noexcept;
};

}  // namespace sumexp::python
