#pragma once

#include "binding/call.hpp"
#include "table/operation.hpp"

namespace sumexp::python {

// Gives a call of an operation its arguments. `values` are in the order of its parameters, and those that are missing
// at the end keep their defaults. `internal` is None, or a dict for its internal parameters.
void read_arguments(Call& call, table::AnyCall& target, const nb::tuple& values, nb::handle internal);

}  // namespace sumexp::python
