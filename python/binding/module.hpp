#pragma once

#include "binding/objects.hpp"

// A file adds to the extension by defining static objects of these two types.
namespace sumexp::python {

class Call;

// An operation on arrays, which Python runs as `sumexp._call.call(name, *arguments)`.
struct Kernel {
  using Body = nb::object (*)(Call& call);
  Kernel(const char* name, Body body) noexcept;

  const char* name;
  Body body;
};

// Anything else: classes and plain functions of `sumexp._core`.
struct Definitions {
  explicit Definitions(void (*define)(nb::module_& module)) noexcept;
};

}  // namespace sumexp::python
